"""A hybrid model with random weights: LFM2's architecture, and a token for each byte."""

import gguf
import numpy as np

WIDTH, INNER, HEADS, KV_HEADS, KERNEL = 64, 96, 4, 2, 3
HEAD = WIDTH // HEADS
LAYER = {
    "attn_norm": (WIDTH,),
    "ffn_norm": (WIDTH,),
    "ffn_gate": (INNER, WIDTH),
    "ffn_up": (INNER, WIDTH),
    "ffn_down": (WIDTH, INNER),
}
CONVOLUTION = {
    "shortconv.conv": (WIDTH, KERNEL),
    "shortconv.in_proj": (3 * WIDTH, WIDTH),
    "shortconv.out_proj": (WIDTH, WIDTH),
}
ATTENTION = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_HEADS * HEAD, WIDTH),
    "attn_v": (KV_HEADS * HEAD, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "attn_q_norm": (HEAD,),
    "attn_k_norm": (HEAD,),
}


def write(path):
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    letters = [*map(chr, printable), *(chr(256 + n) for n in range(256 - len(printable)))]
    tokens = [*letters, "ÿÿ", "<s>", "</s>"]
    writer = gguf.GGUFWriter(path, "lfm2")
    writer.add_block_count(2)
    writer.add_context_length(4096)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(INNER)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv([0, KV_HEADS])  # A layer with none is recurrent.
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_uint32("lfm2.shortconv.l_cache", KERNEL)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types([1] * (len(tokens) - 2) + [3, 3])
    writer.add_token_merges(["ÿ ÿ"])
    writer.add_bos_token_id(len(tokens) - 2)
    writer.add_eos_token_id(len(tokens) - 1)
    writer.add_add_bos_token(False)
    shapes = {"token_embd": (len(tokens), WIDTH), "token_embd_norm": (WIDTH,)}
    for index, mixer in enumerate((CONVOLUTION, ATTENTION)):
        shapes |= {f"blk.{index}.{name}": shape for name, shape in (LAYER | mixer).items()}
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = rng.normal(1, 0.2, shape) if len(shape) == 1 else rng.normal(0, 0.15, shape)
        if name == "token_embd":
            values[94:] *= 0.01  # It writes plain letters.
        writer.add_tensor(f"{name}.weight", values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
