"""Makes a GGUF file of SmolLM2-135M-Instruct or SmolLM3-3B, which the hub has as safetensors.

python -m tests.support.gguf_conversion HuggingFaceTB/SmolLM3-3B smollm3-f16.gguf
"""

import json
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
from huggingface_hub import snapshot_download

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PRE_TOKENIZERS = {"llama": "smollm", "smollm3": "smaug-bpe"}


def tensors(path):
    data = np.memmap(path, np.uint8, "r")
    (size,) = struct.unpack("<Q", data[:8])
    for name, entry in json.loads(bytes(data[8 : 8 + size])).items():
        if name != "__metadata__":
            start, end = (8 + size + offset for offset in entry["data_offsets"])
            bfloats = data[start:end].view(np.uint16).astype(np.uint32)
            yield name, (bfloats << 16).view(np.float32).reshape(entry["shape"])


def add_tokenizer(writer, folder, config):
    tokenizer, chat = (json.loads((folder / f"{name}.json").read_bytes()) for name in ("tokenizer", "tokenizer_config"))
    added = {each["content"]: each for each in tokenizer["added_tokens"]}
    vocabulary = tokenizer["model"]["vocab"] | {token: each["id"] for token, each in added.items()}
    tokens = sorted(vocabulary, key=vocabulary.get)
    kinds = {True: gguf.TokenType.CONTROL, False: gguf.TokenType.USER_DEFINED, None: gguf.TokenType.NORMAL}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(PRE_TOKENIZERS[config["model_type"]])
    writer.add_token_list(tokens)
    writer.add_token_types([kinds[added.get(each, {}).get("special")] for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(chat.get("chat_template") or (folder / "chat_template.jinja").read_text())


def convert(target, repository=SMALL):
    folder = Path(snapshot_download(repository, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]))
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(target, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    add_tokenizer(writer, folder, config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for path in sorted(folder.glob("model*.safetensors")):
        for name, tensor in tensors(path):
            if count := heads.get(name.split(".")[-2]):  # llama.cpp interleaves the two halves of each head.
                tensor = tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            stored = tensor.astype(np.float16) if tensor.ndim == 2 else tensor
            writer.add_tensor(names.get_name(name, (".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(sys.argv[2], sys.argv[1])
