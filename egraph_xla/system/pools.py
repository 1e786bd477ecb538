"""The workers that are kept between calls. Nothing slow is imported here, so they can start while JAX loads."""

from egraph_xla.system.worker import Pool

SEARCHERS = Pool(preload="egraph_xla.search.job", RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
PARSERS = Pool(preload="egraph_xla.readers.foreign", JAX_PLATFORMS="cpu")
