# MOVED: this folder goes with its two files
