# serve run examples/ray-serve.yaml
http_options:
  host: 127.0.0.1 # 0.0.0.0 admits other machines; first set an API key (docs/ray.md)
  port: 8000

applications:
  - name: forerun
    route_prefix: /
    import_path: forerun.server.ray:build
    args: # the flags of `forerun serve`
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      dtype: q8
    deployments:
      - name: Forerun
        num_replicas: 2
        ray_actor_options:
          num_cpus: 2 # each replica's threads
          num_gpus: 0 # with `device: cuda`, set 1, or the replicas of a node all use cuda:0
