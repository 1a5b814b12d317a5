TARGET := $(or $(CARGO_TARGET_DIR),target)
E2E := $(TARGET)/debug/oarlock-e2e

.PHONY: demo test lint unit manifests cluster packaging soak bench differential generate build

demo: build
	@$(E2E) demo $(if $(STAY),--stay)

test: lint unit manifests cluster packaging

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

# Two of these fail when crds/ or the reference has drifted from the code.
unit:
	cargo test --workspace --locked

manifests packaging differential: build
	$(E2E) $@

cluster: build
	$(E2E) demo > /dev/null
	$(E2E) simulated
	$(E2E) soak --seeds 4 --sweep 9
	$(E2E) real

soak: build
	$(E2E) soak --seeds 200 --sweep 1 --minutes 30

# PARTS names some of: agent domains throughput scale queue planner packing.
bench: build
	cargo build --release --locked --bin oarlock --example baselines
	OARLOCK_E2E_BINARY=$(abspath $(TARGET))/release/oarlock $(E2E) bench $(PARTS)

generate: build
	UPDATE_GENERATED=1 cargo test --workspace --lib the_generated
	$(E2E) manifests --write

build:
	cargo build --workspace --locked
