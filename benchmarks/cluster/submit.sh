#!/usr/bin/env bash
# Runs the benchmarks as Ray jobs, on your own cluster and bucket. NOT RUN ON A CLOUD.
#
#   ray up benchmarks/cluster/ray-aws.yaml
#   ray dashboard benchmarks/cluster/ray-aws.yaml &      # forwards the jobs API to this machine
#   benchmarks/cluster/submit.sh s3://BUCKET/PREFIX --scale 10
#   ray rsync-down benchmarks/cluster/ray-aws.yaml /tmp/distread-results/ benchmarks/output/
#   ray down benchmarks/cluster/ray-aws.yaml
#
# Arguments after the bucket go to `python -m benchmarks`. For Dask, run that on a machine beside the
# cluster, with --bucket and --dask-address.
set -euo pipefail
bucket=${1:?usage: submit.sh s3://BUCKET/PREFIX [benchmark options]}
shift
cd "$(dirname "$0")/../.."

submit() {
    ray job submit --address "${RAY_JOBS_URL:-http://127.0.0.1:8265}" --working-dir . -- \
        python -m benchmarks "$@" --bucket "$bucket" --data /tmp/distread-data
}

submit write "$@"
submit run --ray-address auto --readers ray,ray-tuned,distread-ray --out /tmp/distread-results/ray "$@"
