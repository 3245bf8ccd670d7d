# Runs a package that was approved elsewhere, and uploads its evidence.
#
# The repository holds `agent.pack` (from `openchia pack --with-layers`), `builder.pem` (from the
# builder's `openchia key`) and `ci/config.yaml`, which lists the approvers' keys and the allowed hosts,
# and names the signing key:
#
#   openchia:
#     approvers: ["ssh-ed25519 AAAA..."]
#     signing_key: signer
#     egress:
#       credentials:
#         signer: {kind: env, variable: OPENCHIA_SIGNING_KEY, hosts: []}
name: Run the approved package
on: workflow_dispatch
permissions:
  contents: read
jobs:
  run:
    runs-on: ubuntu-latest
    env:
      OPENCHIA_HOME: ${{ github.workspace }}/ci
      OPENCHIA_SIGNING_KEY: ${{ secrets.OPENCHIA_SIGNING_KEY }}
    steps:
      - uses: actions/checkout@v4
      - name: Install openchia
        run: cargo install --locked --git "$SOURCE" openchia
        env:
          SOURCE: ${{ vars.OPENCHIA_REPOSITORY }}
          OPENCHIA_SIGNING_KEY: ""
      - name: Import and run
        run: openchia run "$(openchia import agent.pack --key builder.pem)" --out results
      - name: Export the evidence
        if: ${{ !cancelled() }}
        run: |
          mkdir evidence
          openchia export last -o evidence/run.tar
          openchia report last --no-content -o evidence/report.html
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: evidence
          path: evidence
