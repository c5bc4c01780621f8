# Builds the C in place and incrementally, with nothing but a compiler. pip uses setup.py instead.
#   make -f src/build.mk PYTHON=python3 [OBJECTS=dir] [LIBRARIES=dir] [CFLAGS=...]
include src/flags.mk

OBJECTS ?= build/objects
LIBRARIES ?= pynccl
INCLUDE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
ifeq ($(shell $(PYTHON) -c "import sys; print('t' in sys.abiflags)"),True)
$(error pynccl does not run on free-threaded Python, because its C relies on the GIL)
endif
FLAGS := $(COMMON_FLAGS) $(CFLAGS)

HOST := $(patsubst %.c,$(OBJECTS)/%.o,$(wildcard src/fold/*.c src/host/*.c src/host/*/*.c))
GLUE := $(patsubst %.c,$(OBJECTS)/%.o,$(wildcard src/glue/*.c))
HEADERS := $(wildcard src/*/*.h src/*/*/*.h)

all: $(LIBRARIES)/_libhost.abi3.so $(LIBRARIES)/_glue.abi3.so
	@:

# `pip install -e` leaves the libraries but no objects. This keeps make from compiling them again
# while they are newer than the sources.
.SECONDARY: $(HOST) $(GLUE)

$(HOST): FLAGS += $(HOST_FLAGS)
$(GLUE): FLAGS += -isystem $(INCLUDE)

$(OBJECTS)/%.o: %.c src/flags.mk
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(FLAGS) -MMD -MP -c $< -o $@

# Linked under another name and then moved, because a running job may have the old file mapped.
# The headers are listed because without objects there are no .d files that name them.
$(LIBRARIES)/_libhost.abi3.so: $(HOST) $(HEADERS)
	@$(CC) $(FLAGS) -shared $(HOST_LINK_FLAGS) $(HOST) -o $@.new && mv $@.new $@

$(LIBRARIES)/_glue.abi3.so: $(GLUE) $(HEADERS)
	@$(CC) $(FLAGS) -shared $(GLUE) -o $@.new && mv $@.new $@

-include $(HOST:.o=.d) $(GLUE:.o=.d)
