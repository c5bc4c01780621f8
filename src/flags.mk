# The compiler's flags, for build.mk and for setup.py. setup.py reads each line as NAME = words,
# so use nothing else of make's here.

# Without -ffp-contract=off a compiler may fuse a multiply and an add, and change the last bit.
COMMON_FLAGS = -std=c11 -O3 -g1 -ffp-contract=off -fvisibility=hidden -pthread -fPIC -fno-plt -Wall -Wextra
HOST_FLAGS = -D_GNU_SOURCE

# The host library has its own name and binds its own symbols, so that it can share a process with
# a real NCCL.
HOST_LINK_FLAGS = -Wl,-Bsymbolic -Wl,-soname,libpynccl-host.so
