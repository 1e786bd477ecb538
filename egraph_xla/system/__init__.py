"""What the product needs of the machine: child processes, files and the terminal."""
