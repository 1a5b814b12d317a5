TARGET := $(or $(CARGO_TARGET_DIR),target)
E2E := $(TARGET)/debug/oarlock-e2e

.PHONY: demo test lint unit cluster bench differential crds build

demo: build
	@$(E2E) demo $(if $(STAY),--stay)

test: lint unit cluster

lint:
	cargo fmt --all --check
	cargo clippy --workspace --all-targets --locked -- -D warnings

# One of these fails when crds/ has drifted from the types.
unit:
	cargo test --workspace --locked

cluster: build
	$(E2E) demo > /dev/null
	$(E2E) simulated
	$(E2E) real

differential: build
	$(E2E) differential

bench: build
	cargo build --release --locked
	OARLOCK_E2E_BINARY=$(abspath $(TARGET))/release/oarlock $(E2E) bench

crds:
	UPDATE_CRDS=1 cargo test --workspace --lib crd_files

build:
	cargo build --workspace --locked
