# A Ray cluster on AWS for Paddock: a head that only coordinates, a small on-demand pool that
# stays up, and spot nodes for the rest. Start it with `ray up examples/ray-cluster.yaml`.
#
# Make two instance profiles first, since Ray gives workers none. paddock-worker needs the artifact
# store. paddock-head needs to run EC2 instances, and iam:PassRole for the workers' role.
cluster_name: paddock
max_workers: 14
upscaling_speed: 100  # launch all that a backlog needs in one step
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no replica or stage runs here
    node_config:
      InstanceType: m7i.xlarge
      IamInstanceProfile: {Name: paddock-head}

  cpu-on-demand:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      IamInstanceProfile: &profile {Name: paddock-worker}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3}}

  cpu-spot:
    max_workers: 8
    resources: {CPU: 16}
    node_config:
      InstanceType: c7i.4xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

  l40s-spot:
    max_workers: 4
    resources: {CPU: 8, GPU: 1, "accelerator_type:L40S": 1}
    node_config:
      InstanceType: g6e.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: *profile
      BlockDeviceMappings: *disk

# Every node needs the same Python, Ray and Paddock. Put your own image here: deploy/Dockerfile.cuda
# runs on both kinds of node.
docker:
  image: registry.example.com/paddock-cuda:0.2.0
  container_name: paddock
  run_options: ["--entrypoint=''", "--user=0"]  # Ray's launcher runs its own shell, as root

setup_commands: []
head_setup_commands:
  - pip install boto3  # for the autoscaler
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
