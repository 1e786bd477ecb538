"""Users' scripts, from start to end. `LONGER=20` in the environment gives the long form of each."""

NAMES = ("diffrax_fit", "encoder_server", "numpyro_nuts", "equinox_gru", "keras_convnet")
