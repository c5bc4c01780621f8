# Builds the C in place and incrementally, with nothing but a compiler. pip uses setup.py instead.
#   make -f src/build.mk PYTHON=python3 [OBJECTS=dir] [LIBRARIES=dir] [CFLAGS=...]
OBJECTS ?= build/objects
LIBRARIES ?= pynccl
CFLAGS ?= -O3 -g1
INCLUDE := $(shell $(PYTHON) -c "import sysconfig; print(sysconfig.get_path('include'))")
FLAGS := -std=c11 -ffp-contract=off -fvisibility=hidden -pthread -fPIC -Wall -Wextra $(CFLAGS)

HOST := $(patsubst %.c,$(OBJECTS)/%.o,$(wildcard src/fold/*.c src/host/*.c src/host/engine/*.c))
GLUE := $(patsubst %.c,$(OBJECTS)/%.o,$(wildcard src/glue/*.c))

all: $(LIBRARIES)/_libhost.abi3.so $(LIBRARIES)/_glue.abi3.so
	@:

$(HOST): FLAGS += -D_GNU_SOURCE
$(GLUE): FLAGS += -isystem $(INCLUDE)

$(OBJECTS)/%.o: %.c
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(FLAGS) -MMD -MP -c $< -o $@

# Linked under another name and then moved, because a running job may have the old file mapped.
$(LIBRARIES)/_libhost.abi3.so: $(HOST)
	@$(CC) $(FLAGS) -shared -Wl,-Bsymbolic -Wl,-soname,libpynccl-host.so $^ -o $@.new && mv $@.new $@

$(LIBRARIES)/_glue.abi3.so: $(GLUE)
	@$(CC) $(FLAGS) -shared $^ -o $@.new && mv $@.new $@

-include $(HOST:.o=.d) $(GLUE:.o=.d)
