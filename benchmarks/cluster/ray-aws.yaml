# A Ray cluster for the benchmarks. NOT RUN ON A CLOUD: it follows Ray's schema, and is otherwise untried.
# It starts five machines that cost money until `ray down`. submit.sh beside it has the steps.
cluster_name: distread-benchmarks
max_workers: 4

provider:
  type: aws
  region: us-east-1 # the bucket's region
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: { CPU: 0 } # runs the driver and no tasks
    node_config:
      InstanceType: m6in.2xlarge
      BlockDeviceMappings: # the datasets are written here before they are uploaded
        - { DeviceName: /dev/sda1, Ebs: { VolumeSize: 300, VolumeType: gp3 } }
  worker:
    min_workers: 4 # a fixed size, so that every reader gets the same cluster
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: m6in.2xlarge
      IamInstanceProfile: { Name: ray-autoscaler-v1 } # Ray's own role, which can reach S3

file_mounts:
  ~/distread: . # run `ray up` from the root of the checkout
rsync_exclude: [".venv*", "benchmarks/data", "benchmarks/output"]

# The machine image's default Python must be 3.11 or later.
setup_commands:
  - cd ~/distread && pip install ".[ray]" "ray[default]" boto3 matplotlib tpchgen-cli

head_start_ray_commands:
  - ulimit -n 65536; ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
