STACK := python3 tests/stack/stack.py
SOURCES := python3 tests/stack/sources.py
LINTERS := target/tools/linters/bin
# The demo, the benchmark and the fault run are one program, in tests/runs.
RUNS := --locked --bench runs
# Tests mostly wait for the servers, so more of them run at once than there are cores.
TEST_THREADS ?= 4

.PHONY: help demo test test-cdc up down bench chaos fuzz simulate lint tools

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-9s %s\n", $$1, $$2 }' Makefile

demo: tools ## Kill weir in mid-delivery on real servers, then apply a changelog
	cargo test $(RUNS) --no-run
	@$(STACK) with cargo test --quiet $(RUNS) -- demo

test: tools ## Run the tests on real servers; ARGS=blocking picks some by name
	cargo test --locked --no-run
	$(STACK) with cargo test --locked --no-fail-fast -- --test-threads $(TEST_THREADS) $(ARGS)

test-cdc: tools ## Compare ClickHouse with real PostgreSQL, MySQL and MongoDB behind real connectors
	@$(SOURCES) install
	cargo test --locked --test cdc --no-run
	$(STACK) with $(SOURCES) with cargo test --locked --test cdc -- --test-threads $(TEST_THREADS) $(ARGS)

up: tools ## Start Kafka and ClickHouse, and write their addresses to target/stack/env
	@$(STACK) up

down: tools ## Stop those servers and delete their data
	@$(STACK) down

bench: tools ## Measure weir against its targets; ARGS=--help lists the options
	@$(STACK) check curl kcat
	@$(STACK) install
	cargo test --release $(RUNS) -- bench $(ARGS)

chaos: tools ## Count lost and doubled records under faults; ARGS=--help lists the options
	@$(STACK) install
	cargo test --release $(RUNS) -- chaos $(ARGS)

FORMAT ?= debezium
SECONDS ?= 180
fuzz: ## Fuzz the parser of one FORMAT for SECONDS, which needs no servers
	tests/fuzz/run $(FORMAT) $(SECONDS)

simulate: tools ## Run 100,000 seeds of the delivery simulator, which needs no servers
	WEIR_SIM_SEEDS=100000 cargo test --locked --lib simulator

# Clippy uses the test profile so that librdkafka is compiled once for both.
lint: tools ## Run rustfmt, clippy, shellcheck, ruff and mypy
	@$(STACK) linters
	cargo fmt --check
	cargo clippy --locked --profile test --all-targets -- -D warnings
	$(LINTERS)/shellcheck .ci/run tests/fuzz/run
	$(LINTERS)/ruff format --no-cache --check tests/stack
	$(LINTERS)/ruff check --no-cache tests/stack
	$(LINTERS)/mypy --strict --cache-dir target/mypy tests/stack

tools:
	@python3 -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null || { \
	  echo 'Python 3.10 or later is missing. On Debian or Ubuntu, run:'; \
	  echo '  sudo apt-get install -y python3 python3-venv'; exit 1; } >&2
	@$(STACK) check
