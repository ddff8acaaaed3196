# Puts values/engine.yaml on one NVIDIA GPU. Give it to helm after that file. It has never run on a GPU.
engine:
  # Helm replaces a list whole, so every argument is here again.
  args:
    - serve-model
    - HuggingFaceTB/SmolLM2-135M-Instruct
    - --host=0.0.0.0
    - --port=8000
    - --device-budget=50%
    - --host-budget=4GiB
    - --disk-budget=10GiB
    - --disk-path=/data/kv
  resources:
    requests: {cpu: "2", memory: 10Gi}
    limits: {memory: 16Gi, nvidia.com/gpu: 1}
pod:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
