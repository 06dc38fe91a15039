name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # The programs hold this image's C library, so it is the one that the tests use. buildah needs namespaces.
    container:
      image: rust:1.95-bookworm
      options: --privileged
    env:
      # Without this variable of the repository, the image is only attached to the release.
      REPOSITORY: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Install the tools
        run: |
          apt-get -qq update
          apt-get -qq install --no-install-recommends buildah gcc-aarch64-linux-gnu libc6-dev-arm64-cross gh
          micromamba create --yes --quiet --prefix "$HOME/.cache/portolan/tools" --channel conda-forge cargo-deny kubernetes-helm
          cargo install --locked cargo-cyclonedx
          rustup target add aarch64-unknown-linux-gnu
      - name: Log in to the registry
        if: env.REPOSITORY != ''
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: printenv REGISTRY_PASSWORD | buildah login --username "$REGISTRY_USER" --password-stdin "${REPOSITORY%%/*}"
      - run: deploy/release --tag "$GITHUB_REF_NAME" ${REPOSITORY:+--repository "$REPOSITORY" --push}
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --notes-file dist/NOTES.md dist/portolan-* dist/LICENSE dist/SHA256SUMS
