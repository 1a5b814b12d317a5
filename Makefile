TARGET := $(or $(CARGO_TARGET_DIR),target)
E2E := $(TARGET)/debug/oarlock-e2e

# The tests on real kubelets that `make test` runs. `make test-full` runs the others.
REAL_FIRST := real_workloads:: a_job_runs_as_a_gang_in_a_derived_domain two_pods_share_a_gpu_under_the_limits_of_its_daemon
MAIN_JOB := domains::a_gang_covers_num_nodes_in_as_few_cliques_as_it_can

.PHONY: demo check test test-full lint unit manifests real-rest packaging installed more-seeds soak bench bench-recovery differential generate build

demo: build
	@$(E2E) demo $(if $(STAY),--stay) $(if $(EMPTY),--empty)

check: lint unit

test: check manifests
	$(E2E) simulated
	$(E2E) real $(REAL_FIRST)

# The tests on real kubelets mostly wait, so the packaging test and then the simulation run beside them.
test-full: build
	$(E2E) demo > /dev/null
	$(E2E) tutorial > /dev/null
	$(E2E) soak --seeds 6 --races 1 --sweep 9
	$(MAKE) --jobs=2 --assume-old=build real-rest packaging more-seeds
	$(MAKE) --assume-old=build --assume-old=packaging installed

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

# Two of these fail when crds/ or the reference has drifted from the code.
unit:
	cargo test --workspace --tests --locked

manifests: build
	$(E2E) manifests

# The second set of cases has resource claims.
differential: build
	$(E2E) differential
	$(E2E) differential --first-seed 1000000

real-rest: build
	$(E2E) real $(addprefix --skip=,$(REAL_FIRST))

packaging: build
	nice -n 19 $(E2E) packaging

# The installed programs, as operator, agent and keeper, run a gang in a domain. That has deadlines, so it is not beside the rest.
installed: packaging
	for from in git archive; do \
		OARLOCK_E2E_BINARY=$(abspath $(TARGET))/packaging/oarlock-from-$$from $(E2E) simulated $(MAIN_JOB) || exit 1; \
	done

more-seeds:
	OARLOCK_SIMULATION_SEEDS=4..16 nice -n 19 cargo test --workspace --lib --locked the_invariants_hold_under_faults
	OARLOCK_SIMULATION_SEEDS=4..10 nice -n 19 cargo test --workspace --lib --locked the_invariants_hold -- --skip under_faults

soak: build
	OARLOCK_SIMULATION_SEEDS=4..16 cargo test --workspace --lib --locked the_invariants_hold
	cargo build --release --locked --bin oarlock
	OARLOCK_E2E_BINARY=$(abspath $(TARGET))/release/oarlock $(E2E) soak --seeds 200 --races 40 --sweep 1 --minutes 30

# PARTS names some of: agent domains throughput claims frameworks production scale queue queues trace events planner large packing mig top.
bench: build
	cargo build --release --locked --bin oarlock --example baselines
	OARLOCK_E2E_BINARY=$(abspath $(TARGET))/release/oarlock $(E2E) bench $(PARTS)

bench-recovery: build
	cargo build --release --locked --bin oarlock
	OARLOCK_E2E_BINARY=$(abspath $(TARGET))/release/oarlock $(E2E) bench-recovery

generate: build
	UPDATE_GENERATED=1 cargo test --workspace --lib the_generated
	$(E2E) manifests --write

build:
	cargo build --workspace --locked

include release.mk
