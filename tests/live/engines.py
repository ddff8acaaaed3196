"""A real vLLM or SGLang on the CPU, with a tiny model of dummy weights. Prompts and replies are token ids."""

import json
import os
import signal
from pathlib import Path

from tests.support.processes import Process, free_port
from tests.support.web import request

CONTEXT, VOCABULARY = 1024, 128
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENVIRONMENT = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "TORCHDYNAMO_DISABLE": "1",
}


class Ports:
    """An engine's three ports, which outlive a restart of it."""

    def __init__(self):
        self.web = free_port()
        self.url = f"http://127.0.0.1:{self.web}"
        self.events, self.replay = (f"tcp://127.0.0.1:{free_port()}" for _ in range(2))


class LiveEngine(Process):
    """Its cache holds ``tokens`` tokens, and its replay socket keeps ``replay_batches`` batches.

    It connects to the subscriber of its events, unless it ``binds``. It then says itself which loopback port it took.
    If there are flags ``pasted`` for a shell to read, it has those in place of all that kvgauge needs of it.
    """

    def __init__(self, environment, folder, ports, tokens, replay_batches, binds=False, pasted=None):
        (folder / "config.json").write_text(json.dumps(MODEL))
        self.ports = ports
        events = {"publisher": "zmq", "endpoint": ports.events, "replay_endpoint": ports.replay}
        events |= self.TO_BIND if binds else {}
        command = [Path(environment, "bin/python"), "-m", *self.arguments(folder, tokens).split()]
        command += ["--load-format=dummy", "--skip-tokenizer-init", "--dtype=float32", "--served-model-name=tiny"]
        command += ["--host=127.0.0.1", f"--port={ports.web}"]
        if pasted is None:
            events |= self.EVENTS | {"buffer_steps": replay_batches}
            command += [self.NEEDED, "--kv-events-config", json.dumps(events)]
        else:
            command = ["sh", "-c", f'exec "$@" {pasted}', "sh", *command]
        # It has a process group of its own, so that a kill reaches its workers too.
        super().__init__(command, env=os.environ | ENVIRONMENT | self.VARIABLES, start_new_session=True, cwd=folder)
        self.wait_until(self._answers, timeout=600)

    def _answers(self):
        try:
            return request("GET", f"{self.ports.url}/v1/models").status == 200
        except OSError:
            return False

    def post(self, path, body=None):
        answer = request(
            "POST", self.ports.url + path, json.dumps(body), {"Content-Type": "application/json"}, timeout=300
        )
        assert answer.status == 200, answer.text
        return answer

    def kill(self):
        if self.process.returncode is None:
            os.killpg(self.process.pid, signal.SIGKILL)
        return self.process.wait()

    stop = kill


class LiveVllm(LiveEngine):
    BLOCK_TOKENS = 32
    NEEDED = "--enable-prefix-caching"
    EVENTS = {"enable_kv_cache_events": True}  # noqa: RUF012
    # This wildcard alone means a free port of VLLM_HOST_IP, and not every address.
    TO_BIND = {"endpoint": "tcp://*:0"}  # noqa: RUF012
    VARIABLES = {  # noqa: RUF012
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    }

    def arguments(self, folder, tokens):
        # vLLM keeps one block back.
        return f"""
            vllm.entrypoints.openai.api_server --model={folder} --enforce-eager --max-model-len={CONTEXT}
            --max-num-seqs=16 --max-num-batched-tokens=512 --no-enable-prefix-caching --enable-prompt-tokens-details
            --block-size={self.BLOCK_TOKENS} --num-gpu-blocks-override={tokens // self.BLOCK_TOKENS + 1}
            --kv-cache-memory-bytes={64 * 2**20} --gpu-memory-utilization=0.05
        """

    def complete(self, prompt, reply_tokens):
        """The reply, and how many of the prompt's tokens the engine says were cached."""
        body = {"model": "tiny", "prompt": prompt, "max_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
        answer = self.post("/v1/completions", body | {"return_token_ids": True}).json()
        return answer["choices"][0]["token_ids"], answer["usage"]["prompt_tokens_details"]["cached_tokens"]

    def reset(self):
        self.post("/reset_prefix_cache")


class LiveSglang(LiveEngine):
    BLOCK_TOKENS = 1
    NEEDED = "--enable-metrics"
    EVENTS = {}  # noqa: RUF012
    TO_BIND = {"bind": True}  # noqa: RUF012
    VARIABLES = {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_HOST_IP": "127.0.0.1"}  # noqa: RUF012

    def arguments(self, folder, tokens):
        return f"""
            sglang.launch_server --model-path={folder} --device=cpu --attention-backend=torch_native
            --sampling-backend=pytorch --grammar-backend=none --disable-overlap-schedule --skip-server-warmup
            --context-length={CONTEXT} --max-total-tokens={tokens} --max-running-requests=16 --chunked-prefill-size=512
            --mem-fraction-static=0.3 --enable-cache-report
        """

    def complete(self, prompt, reply_tokens):
        sampling = {"max_new_tokens": reply_tokens, "temperature": 0, "ignore_eos": True}
        answer = self.post("/generate", {"input_ids": prompt, "sampling_params": sampling}).json()
        return answer["output_ids"], answer["meta_info"]["cached_tokens"]

    def reset(self):
        self.post("/flush_cache")
