# The steps of .github/workflows/ci.yaml. docs/development/releasing.md says in which order they run.

VERSION := $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml | head -1)
ARCH := $(subst aarch64,arm64,$(subst x86_64,amd64,$(shell uname -m)))
DIST := $(TARGET)/dist
DOCKER := docker
IMAGE = $(or $(REGISTRY),$(error set REGISTRY))/oarlock
# Release 0.1.0.
PREVIOUS := c05cd671ad5b41d5ca6d3c42e68f0e137a4e8485

.PHONY: test-upgrade release-tag release-image release-archive release-files release-push release-publish

test-upgrade: build
	rm -rf $(TARGET)/previous/source && mkdir -p $(TARGET)/previous/source
	git archive $(PREVIOUS) | tar -x -C $(TARGET)/previous/source
	cd $(TARGET)/previous/source && CARGO_TARGET_DIR=.. CARGO_INCREMENTAL=0 cargo build --locked --bin oarlock
	$(E2E) upgrade $(TARGET)/previous

release-tag:
	@test "$(TAG)" = "v$(VERSION)" || { echo "the tag is '$(TAG)', and the version is $(VERSION)" >&2; exit 1; }
	@grep -qx '## $(VERSION)' CHANGELOG.md || { echo "CHANGELOG.md has no section for $(VERSION)" >&2; exit 1; }
	@! grep -n 'example\.com' config/olm/base/csv.yaml || { echo "config/olm/base/csv.yaml still has the example contact" >&2; exit 1; }

# These two are for this machine's architecture.
release-image:
	$(DOCKER) build --tag $(IMAGE):$(VERSION)-$(ARCH) .
	$(DOCKER) push $(IMAGE):$(VERSION)-$(ARCH)

release-archive:
	cargo build --release --locked --bins
	mkdir -p $(DIST)
	tar -czf $(DIST)/oarlock-$(VERSION)-linux-$(ARCH).tar.gz LICENSE -C $(TARGET)/release oarlock kubectl-oarlock

release-files: build
	$(E2E) release $(DIST) --registry='$(REGISTRY)' --downloads='$(DOWNLOADS)'

release-push:
	$(DOCKER) buildx imagetools create --tag $(IMAGE):$(VERSION) $(IMAGE):$(VERSION)-amd64 $(IMAGE):$(VERSION)-arm64
	$(DOCKER) build --file bundle.Dockerfile --tag $(IMAGE)-bundle:$(VERSION) - < $(DIST)/oarlock-bundle-$(VERSION).tar.gz
	$(DOCKER) push $(IMAGE)-bundle:$(VERSION)
	helm push $(DIST)/oarlock-$(VERSION).tgz oci://$(REGISTRY)/charts

release-publish:
	awk '/^## / { own = $$2 == "$(VERSION)"; next } own' CHANGELOG.md \
		| gh release create v$(VERSION) --verify-tag --title 'Oarlock $(VERSION)' --notes-file - $(DIST)/*
