"""Runs the `main` of a library that it loads privately: host.py LIBRARY WORD..."""

import ctypes
import os
import sys

words = [os.fsencode(word) for word in sys.argv[1:]]
main = ctypes.CDLL(sys.argv[1], os.RTLD_LOCAL).main
sys.exit(main(len(words), (ctypes.c_char_p * (len(words) + 1))(*words)))
