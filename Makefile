# `make` builds libfabric.so.1, libselvedge-fi.so and selvedge in target/release. CONTRIBUTING.md lists the other goals.

PROFILE ?= release
PREFIX ?= /usr/local
CARGO ?= cargo
CFLAGS ?= -O1 -g

out := target/$(PROFILE)
build := $(if $(PORTABLE),packaging/portable )$(CARGO) build --profile $(PROFILE:debug=dev) --target-dir target
export SELVEDGE_BUILD := $(abspath $(out))
export PYTHONDONTWRITEBYTECODE := 1

.PHONY: all library command install deb dist lint format clean bench soak fuzz test test-tools test-rust test-sanitizer test-c test-command \
	test-mpi test-clients test-valgrind test-packages test-instructions test-rdma test-gpu test-vendor test-aarch64 test-crowd \
	rust-tests c-tests test-programs test-conformance test-api test-networks test-hangs test-stock test-dist rdma-report gpu-report
.NOTPARALLEL:
.DELETE_ON_ERROR:

# The two libraries link at the same time.
all:
	$(build) --package selvedge-libfabric --package selvedge-plugin
	@ln -sf libselvedge_plugin.so $(out)/libselvedge-fi.so
	@$(MAKE) --no-print-directory command

library:
	$(build) --package selvedge-libfabric
	@ln -sf libfabric.so $(out)/libfabric.so.1

# It gains nothing from being optimised as one unit, which takes twice as long.
command: library
	SELVEDGE_CARRY_LIBRARY=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 $(build) --package selvedge-cli

# `sudo make install` has no Cargo on its path, and installs what `make` left.
install: $(if $(shell command -v $(CARGO)),all)
	packaging/install "$(out)" "$(PREFIX)" "$(DESTDIR)"

deb: all
	packaging/build-deb $(out) target/debian

dist:
	@$(MAKE) --no-print-directory all PORTABLE=1
	packaging/build-dist $(out) target/dist

lint:
	scripts/lint

format:
	scripts/lint --fix

clean:
	$(CARGO) clean

# Tests

providers := -p selvedge -p shm -p tcp -p 'tcp;ofi_rxm'
on_ours := scripts/isolated env LD_LIBRARY_PATH="$(SELVEDGE_BUILD)"
# Argobots gives a thread 16 KiB. A debug build's frames are larger.
small_stack := $(if $(filter release,$(PROFILE)),--stack 8192)

# These cases mostly wait, so they run beside the rest of their suite.
networks := callers/ ways/ rails/ jobs/on_rails
c_suites := test-conformance test-api test-robustness-selvedge test-robustness-shm test-robustness-tcp test-networks

# Linking leaves a core idle, and most suites wait more than they work. No suite has to compete with a build.
test: test-tools
	$(CARGO) fetch --quiet
	@scripts/side-by-side library rust-tests c-tests
	@scripts/side-by-side test-rust $(c_suites)

test-programs: test-tools command c-tests
	@scripts/side-by-side test-command test-mpi test-vendor

rust-tests:
	$(CARGO) test --workspace --no-run

c-tests: $(addprefix target/tests/,conformance api robustness vendor gpu)

test-tools:
	@scripts/need-packages gcc libc6-dev libfabric-dev libfabric-bin openmpi-bin libopenmpi-dev \
		libibverbs-dev iproute2 nftables python3 tmux

test-rust: test-tools
	$(CARGO) fetch --quiet
	scripts/isolated $(CARGO) test --workspace
	for example in ping_pong rpc forked_workers key_value; do scripts/isolated target/debug/examples/$$example || exit; done

# The sanitizer's runtime comes with the toolchain, behind an unstable flag. One test forgets a buffer on purpose.
test-sanitizer: test-tools
	$(CARGO) fetch --quiet
	RUSTC_BOOTSTRAP=1 RUSTFLAGS=-Zsanitizer=address ASAN_OPTIONS=detect_leaks=0 CARGO_PROFILE_DEV_OPT_LEVEL=0 \
		scripts/isolated $(CARGO) test --target "$$(rustc --print host-tuple)" --target-dir target/sanitizer --package selvedge \
		--test api --test dropped --test soundness --test server

test-c: test-tools library c-tests
	@scripts/side-by-side $(c_suites)

test-conformance test-api: test-%: test-tools library target/tests/%
	$(on_ours) target/tests/$* $(providers) $(small_stack)

test-robustness-%: test-tools library target/tests/robustness
	$(on_ours) target/tests/robustness --provider $* $(addprefix --exclude ,$(networks))

test-networks: test-tools library target/tests/robustness
	$(on_ours) target/tests/robustness -p selvedge -p tcp $(networks)

# valgrind cannot see a write from another process, and it replaces the allocator that one case counts in.
test-valgrind: test-tools library target/tests/conformance
	@scripts/need-packages valgrind
	printf '%s\n' selvedge tcp | $(on_ours) SELVEDGE_SHM_DIRECT=never xargs --max-procs 2 --max-args 1 \
		valgrind --quiet --fair-sched=yes --error-exitcode=1 --suppressions=tests/conformance/valgrind.supp \
		--leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite \
		target/tests/conformance --patience 60 --exclude allocation/ --provider

test-instructions: test-tools library target/tests/instructions
	@scripts/need-packages valgrind
	$(on_ours) tests/instructions/run $(if $(RECORD),--record)

test-crowd: test-tools library target/tests/robustness
	$(on_ours) CROWD_RANKS=512 target/tests/robustness $(addprefix --provider ,$(or $(PROVIDERS),selvedge)) --verbose crowd/

test-aarch64:
	tests/aarch64/run

fuzz:
	fuzz/run

soak: test-tools library target/tests/robustness
	$(on_ours) SOAK_SECONDS=$${SOAK_SECONDS:-300} target/tests/robustness -p selvedge -p tcp soak/
	$(on_ours) JOBS=$${JOBS:-500} target/tests/robustness -p selvedge -p tcp jobs/

test-command: test-tools command
	scripts/isolated tests/command/run

test-mpi: test-tools command
	tests/mpi/run debian

test-hangs: test-tools all
	tests/mpi/hangs debian ompi5 mpich

test-clients: test-tools all
	tests/mpi/run ompi5 mpich
	tests/vendor/run "$$(scripts/conda-prefix peers)/lib/libfabric.so.1"

test-stock: test-tools all $(addprefix target/tests/,conformance api stock)
	scripts/conda-prefix peers >/dev/null
	scripts/isolated tests/stock/run

test-dist: test-tools dist target/tests/conformance
	tests/packages/dist

test-packages: test-tools deb
	tests/packages/run

test-rdma test-gpu test-vendor: test-%: test-tools command
	tests/$*/run

rdma-report: all target/tests/conformance target/tests/api target/tests/rdma
	tests/rdma/report $(HOST)

gpu-report: test-tools all target/tests/nccl
	tests/gpu/hardware

bench: test-tools all
	bench/run

# Each folder of C tests becomes one program, linked with the harness: target/tests/conformance and so on.
objects = $(patsubst tests/%.c,target/tests/objects/%.o,$(wildcard tests/$(1)/*.c))

target/tests/objects/%.o: tests/%.c $(wildcard tests/*/*.h)
	@mkdir -p $(@D)
	@echo "cc $<"
	@$(CC) $(CFLAGS) -D_GNU_SOURCE -Wall -Werror -Itests/harness -c -o $@ $<

.SECONDARY:
.SECONDEXPANSION:
target/tests/%: $$(call objects,$$*) $(call objects,harness)
	@$(CC) $(LDFLAGS) -rdynamic -o $@ $^ -lfabric -lpthread -ldl -lm
