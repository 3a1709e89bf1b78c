# `make` builds target/release/libfabric.so.1 and target/release/selvedge. CONTRIBUTING.md lists the other goals.

PROFILE ?= release
CARGO ?= cargo
CFLAGS ?= -O1 -g

out := target/$(PROFILE)
build := $(CARGO) build --locked --profile $(PROFILE:debug=dev)
export SELVEDGE_BUILD := $(abspath $(out))

.PHONY: all library lint format test test-rust test-packages bench clean
.NOTPARALLEL:

all: library

library:
	$(build) --package selvedge-abi
	ln -sf libfabric.so $(out)/libfabric.so.1

lint:
	scripts/lint

format:
	scripts/lint --fix

test: test-rust

test-packages:
	@scripts/need-packages gcc libc6-dev libfabric-dev libfabric-bin openmpi-bin libopenmpi-dev \
		iproute2 nftables python3 valgrind

test-rust: test-packages
	$(CARGO) test --locked --workspace

bench: all test-packages
	bench/yardstick/compare $(out) "$$(scripts/conda-prefix peers)"

clean:
	$(CARGO) clean

# Each folder of C tests becomes one program, linked with the harness: target/tests/conformance and so on.
harness := $(patsubst tests/%.c,target/tests/objects/%.o,$(wildcard tests/harness/*.c))
objects = $(patsubst tests/%.c,target/tests/objects/%.o,$(wildcard tests/$(1)/*.c))

target/tests/objects/%.o: tests/%.c $(wildcard tests/*/*.h)
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) -D_GNU_SOURCE -Wall -Werror -Itests/harness -c -o $@ $<

.SECONDARY:
.SECONDEXPANSION:
target/tests/%: $$(call objects,$$*) $(harness)
	$(CC) $(LDFLAGS) -rdynamic -o $@ $^ -lfabric -lpthread -ldl -lm
