"""Times embedders against sentence-transformers on a GPU, or against ONNX Runtime on the CPU, in turns in one run.

gpu: BERT-base's shape with random weights, on texts of 512 tokens in one process, and of 10 to 100 through HTTP.
cpu: the real all-MiniLM-L6-v2, on texts of 10 to 100 tokens and of 256.

Every figure counts tokenising, and ends with float32 vectors in a NumPy array. A peer gets its best batch size.
"""

import argparse
import base64
import contextlib
import functools
import http.client
import json
import multiprocessing
import random
import socket
import string
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

MINILM, MINILM_ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def write_bert_base(folder):
    """Returns its words, each of which is one token. They are as long as English tokens are."""
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

    letters = random.Random(0)
    drawn = ("".join(letters.choices(string.ascii_lowercase, k=letters.randint(3, 5))) for _ in range(50_000))
    words = list(dict.fromkeys(drawn))[: 30522 - len(SPECIALS)]
    tokenizer = Tokenizer(models.WordPiece({word: id_ for id_, word in enumerate(SPECIALS + words)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "model_max_length": 512}')
    (folder / "config.json").write_text('{"model_type": "bert", "architectures": ["BertModel"]}')

    generator = np.random.default_rng(0)
    noise = (0.03 * generator.standard_normal(2**22, np.float32)).astype(np.float16)

    def normal(*shape):
        return np.resize(np.roll(noise, generator.integers(len(noise))), shape)

    tables = {"word": 30522, "position": 512, "token_type": 2}
    tensors = {f"embeddings.{name}_embeddings.weight": normal(rows, 768) for name, rows in tables.items()}
    linears = dict.fromkeys(("attention.self.query", "attention.self.key", "attention.self.value"), (768, 768))
    linears |= {"attention.output.dense": (768, 768), "intermediate.dense": (3072, 768), "output.dense": (768, 3072)}
    layers = [f"encoder.layer.{layer}." for layer in range(12)]
    shapes = {layer + name: shape for layer in layers for name, shape in linears.items()} | {"pooler.dense": (768, 768)}
    for name, shape in shapes.items():
        tensors |= {f"{name}.weight": normal(*shape), f"{name}.bias": normal(shape[0])}
    for name in ["embeddings", *(layer + part for layer in layers for part in ("attention.output", "output"))]:
        tensors |= {f"{name}.LayerNorm.weight": 1 + normal(768), f"{name}.LayerNorm.bias": normal(768)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return words


def make_texts(words, count, shortest, longest):
    """Also their count of tokens, with the two special ones of each."""
    generator = random.Random(count)
    lengths = [generator.randint(shortest, longest) for _ in range(count)]
    return [" ".join(generator.choices(words, k=length - 2)) for length in lengths], sum(lengths)


def best_seconds(runs, rounds, clock=time.perf_counter):
    """Runs each in turn, and checks that they agree. A first round warms up."""
    best = dict.fromkeys(runs, float("inf"))
    for round_ in range(rounds + 1):
        results = []
        for name, run in runs.items():
            start = clock()
            results.append(run())
            best[name] = min(best[name], clock() - start) if round_ else best[name]
        first, *others = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True) for vectors in results)
        assert all((first * other).sum(1).min() > 0.999 for other in others), "the engines disagree"
    return best


def report(work, texts, tokens, seconds):
    print(f"{work}: {len(texts)} texts, {tokens} tokens")
    peer = min(time_ for name, time_ in seconds.items() if not name.startswith("Tailrace"))
    for name, time_ in seconds.items():
        rates = f"{tokens / time_:12,.0f} tokens/s {len(texts) / time_:9,.1f} texts/s"
        print(f"  {name:48} {rates} {peer / time_:6.2f}x the peer's best", flush=True)


def _post(job):
    port, texts = job
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        body = json.dumps({"input": texts, "encoding_format": "base64"})
        connection.request("POST", "/v1/embeddings", body, {"Content-Type": "application/json"})
        data = json.loads(connection.getresponse().read())["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), np.float32) for item in data])


@contextlib.contextmanager
def served(folder, flags):
    """Gives a function that waits for the server, and returns its port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "tailrace", "serve", "api_server", str(folder), f"--server-port={port}"]
    server = subprocess.Popen([*command, "--log-level=ERROR", *flags])

    def wait():
        while server.poll() is None:
            with contextlib.suppress(OSError, KeyError):
                _post((port, ["a"]))
                return port
            time.sleep(0.1)
        raise SystemExit("the server did not start")

    try:
        yield wait
    finally:
        server.kill()


def on_gpu(arguments):
    with contextlib.ExitStack() as stack:
        clients = stack.enter_context(multiprocessing.Pool(arguments.clients))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        words = write_bert_base(folder)
        wait_for_server = stack.enter_context(served(folder, [f"--max-prefill-token-num={arguments.step_tokens}"]))
        from sentence_transformers import SentenceTransformer

        import tailrace

        config = tailrace.TurbomindEngineConfig(device="cuda", max_prefill_token_num=arguments.step_tokens)
        ours = stack.enter_context(tailrace.pipeline(folder, config))
        peer = SentenceTransformer(str(folder), device="cuda").half()

        def theirs(texts, sizes):
            def run(size):
                return peer.encode(texts, batch_size=size, convert_to_tensor=True).float().cpu().numpy()

            return {f"sentence-transformers, batches of {size}": lambda size=size: run(size) for size in sizes}

        texts, tokens = make_texts(words, arguments.texts // 8, 512, 512)
        runs = {"Tailrace, pipe.embed": lambda: ours.embed(texts)} | theirs(texts, arguments.peer_batches)
        report("512 tokens a text", texts, tokens, best_seconds(runs, arguments.rounds))

        texts, tokens = make_texts(words, arguments.texts, 10, 100)
        port, size = wait_for_server(), arguments.request_texts
        jobs = [(port, texts[first : first + size]) for first in range(0, len(texts), size)]
        name = f"Tailrace, HTTP, {arguments.clients} clients of {size} texts"
        runs = {name: lambda: np.concatenate(clients.map(_post, jobs, chunksize=1))}
        runs |= {"Tailrace, pipe.embed": lambda: ours.embed(texts)} | theirs(texts, arguments.peer_batches)
        report("10 to 100 tokens a text", texts, tokens, best_seconds(runs, arguments.rounds))


def on_cpu(arguments):
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    import tailrace

    def loaded(tp):
        config = tailrace.TurbomindEngineConfig(device="cpu", num_threads=arguments.threads, tp=tp, devices=[0] * tp)
        return tailrace.pipeline(MINILM, config)

    ours = {tp: loaded(tp) for tp in (1, arguments.threads)}
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = arguments.threads
    session = onnxruntime.InferenceSession(hf_hub_download(MINILM_ONNX, "onnx/model.onnx"), options)
    tokenizer = Tokenizer.from_file(hf_hub_download(MINILM, "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()
    words = sorted(word for word in tokenizer.get_vocab() if word.isascii() and word.isalpha() and word.islower())

    def theirs(texts, size):
        """Sorted by their counts of tokens, so that it pads as little as can be."""
        lists = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort([len(ids) for ids in lists]), np.empty((len(texts), 384), np.float32)
        for first in range(0, len(order), size):
            batch = order[first : first + size]
            ids = np.zeros((len(batch), len(lists[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(lists[index])] = lists[index]
            mask = (ids != 0).astype(np.int64)
            [states] = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
            vectors[batch] = (mask[:, None, :].astype(np.float32) @ states)[:, 0]
        return vectors

    clock = time.process_time if arguments.cpu_time else time.perf_counter
    for count, shortest, longest in ((arguments.texts, 10, 100), (arguments.texts // 4, 256, 256)):
        texts, tokens = make_texts(words, count, shortest, longest)
        runs = {f"Tailrace, tp={tp}": functools.partial(pipe.embed, texts) for tp, pipe in ours.items()}
        for size in arguments.peer_batches:
            runs[f"ONNX Runtime, batches of {size}"] = lambda texts=texts, size=size: theirs(texts, size)
        report(f"{shortest} to {longest} tokens a text", texts, tokens, best_seconds(runs, arguments.rounds, clock))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=("gpu", "cpu"))
    parser.add_argument("--texts", type=int, help="the count of short texts; default: 16384 on a GPU, or 256")
    parser.add_argument("--rounds", type=int, default=3, help="the best of so many counts")
    parser.add_argument("--peer-batches", type=int, nargs="+", help="default: 32 128 512 on a GPU, or 1 8 32")
    parser.add_argument("--clients", type=int, default=8, help="processes that send requests")
    parser.add_argument("--request-texts", type=int, default=128, help="the texts in one request")
    parser.add_argument("--step-tokens", type=int, default=8192, help="max_prefill_token_num, on a GPU")
    parser.add_argument("--threads", type=int, default=2, help="for both engines, on the CPU")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU seconds, for a machine that is busy")
    arguments = parser.parse_args()
    is_gpu = arguments.device == "gpu"
    arguments.texts = arguments.texts or (16384 if is_gpu else 256)
    arguments.peer_batches = arguments.peer_batches or ([32, 128, 512] if is_gpu else [1, 8, 32])
    (on_gpu if is_gpu else on_cpu)(arguments)


if __name__ == "__main__":
    main()
