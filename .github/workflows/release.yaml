name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  files:
    runs-on: ubuntu-24.04
    # The Dockerfile's own compiler, whose C library is old enough for Debian 12.
    container: rust:1.95-bookworm
    defaults:
      run: {shell: bash}
    steps:
      - uses: actions/checkout@v4
      - uses: azure/setup-helm@v4
      - run: IMAGE_REPOSITORY="ghcr.io/${GITHUB_REPOSITORY,,}" TAG="$GITHUB_REF_NAME" SOURCE_COMMIT="$GITHUB_SHA" deploy/release
      - uses: actions/upload-artifact@v4
        with: {name: dist, path: dist}

  publish:
    needs: files
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with: {name: dist, path: dist}
      - name: Build and push the images
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for target in cpu cuda; do
            image="ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}-$target"
            docker build -f deploy/Dockerfile --build-arg SOURCE_COMMIT="$GITHUB_SHA" --target "$target" -t "$image" .
            docker run --rm "$image" --version
            docker push "$image"
          done
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --notes-file CHANGELOG.md
