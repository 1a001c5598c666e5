"""Images in a prompt, against transformers' processor and model."""

import asyncio
import base64
import io
import random

import openai
import pytest
import torch
import transformers
from PIL import ExifTags, Image, ImageDraw, ImageOps
from torch.testing import assert_close
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.vision import Vision
from msa_core.errors import InvalidArgument
from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import ask, generate, start_cluster
from tests.support.models import randomised
from tests.support.web import openai_client, serving_http

TEMPLATE = (
    "{% for message in messages %}{{ message.role }}{{ ':' if message.content[0].type == 'image' else ': ' }}"
    "{% for part in message.content %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}"
    "<end_of_utterance>{% endfor %}assistant:"
)
GRID = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]


def picture(width, height, seed=0, format="PNG", mode="RGB", **options):
    pixels = random.Random(seed).randbytes(width * height * len(mode))
    Image.frombytes(mode, (width, height), pixels).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def on_its_side():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return picture(50, 20, format="JPEG", exif=exif)


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.MODEL)
    tokenizer.add_tokens(["<global-img>", *GRID], special_tokens=True)
    sizes = Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    processor = transformers.Idefics3Processor(sizes, tokenizer, image_seq_len=4, chat_template=TEMPLATE)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        text_config=shape | {"model_type": "llama", "vocab_size": 640, "max_position_embeddings": 1024},
        vision_config=shape | {"image_size": 16, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=None,
    )
    torch.manual_seed(0)
    model = randomised(folder, transformers.Idefics3ForConditionalGeneration(config).eval())
    processor.save_pretrained(folder)
    return model, processor, Checkpoint.open(str(folder))


def turn(role, *parts):
    """Its parts are texts and files."""
    made = api.Turn(role=role)
    for part in parts:
        if isinstance(part, str):
            made.text += part
        else:
            made.images.add(data=part, after_characters=len(made.text))
    return made


async def assert_matches(seeing, cluster, *turns):
    """The user and the assistant take the `turns` in turn. Returns the usage."""
    model, processor, _ = seeing
    *history, last = (turn((api.ROLE_USER, api.ROLE_ASSISTANT)[at % 2], *parts) for at, parts in enumerate(turns))
    completion = await generate(
        cluster.api,
        chat=api.Chat(history=history, message=last.text, images=last.images),
        stopping={"max_tokens": 30, "ignore_eos": True},
        decoding={"logits": True},
    )

    def content(parts):
        return [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]

    messages = [{"role": ("user", "assistant")[at % 2], "content": content(parts)} for at, parts in enumerate(turns)]
    files = [part for parts in turns for part in parts if isinstance(part, bytes)]
    images = [ImageOps.exif_transpose(Image.open(io.BytesIO(file))) for file in files]
    inputs = processor(text=processor.apply_chat_template(messages), images=images or None, return_tensors="pt")
    assert completion.usage.prompt_tokens == inputs.input_ids.shape[1]
    # An image token that the model writes is a word like any other.
    embedded = model.get_input_embeddings()(torch.tensor([[*inputs.input_ids[0], *completion.token_ids]]))
    with torch.no_grad():
        if images:
            seen = model.get_image_features(inputs.pixel_values, inputs.pixel_attention_mask).pooler_output
            embedded[0, (inputs.input_ids[0] == processor.image_token_id).nonzero()[:, 0]] = torch.cat(list(seen))
        expected = model(inputs_embeds=embedded).logits[0, inputs.input_ids.shape[1] - 1 : -1]
    assert_close(
        torch.tensor([list(token.logits) for token in completion.choices[0].tokens]), expected, **tiny.TOLERANCE
    )
    return completion.usage


@pytest.mark.parametrize("one_engine", [True, False], ids=["one-engine", "handoff"])
async def test_logits_match_in_a_mixed_batch_after_preemption(seeing, one_engine, tmp_path):
    conversations = [
        [[picture(40, 40), "What is this?"]],
        [["Only words."]],
        [[picture(9, 70, 1, "WEBP")]],
        [["Compare ", picture(64, 20, 2, mode="RGBA"), " with ", picture(1, 1, 3, mode="L"), "."]],
        [["Look: ", on_its_side()], ["I see."], ["And this?", picture(30, 31, 4, "GIF")]],
    ]
    settings = {"kv_tokens": 200, "block_size": 4, "kv_watermark": 0, "step_tokens": 16, "swap_tokens": 0}
    async with start_cluster(tmp_path, seeing[2], one_engine=one_engine, **settings) as cluster:
        await asyncio.gather(*(assert_matches(seeing, cluster, *turns) for turns in conversations))
        assert cluster.decode[0].engine.core.counters.recomputes


async def test_only_the_same_image_shares_cached_blocks(seeing, tmp_path):
    opening = "A long opening that both prompts share, whatever they then show. "
    async with start_cluster(tmp_path, seeing[2], block_size=4, grpc=False) as cluster:
        first, other, same = [
            await assert_matches(seeing, cluster, [opening, picture(40, 40, seed), "What is it?"]) for seed in (0, 1, 0)
        ]
    assert first.cached_tokens == 0 < other.cached_tokens < same.cached_tokens - 20


@pytest.mark.parametrize(("long_side", "tile_side"), [(96, 24), (100, 16), (24, 24), (33, 32)])
def test_the_gateway_counts_the_tiles_that_the_processor_cuts(long_side, tile_side):
    processor = Idefics3ImageProcessorPil(size={"longest_edge": long_side}, max_image_size={"longest_edge": tile_side})
    vision, draw = Vision(0, 1, tile_side, long_side), random.Random(0)
    for size in [(1, 300), (300, 1), (99, 100), *((draw.randint(1, 120), draw.randint(1, 120)) for _ in range(60))]:
        cut = processor([[Image.new("RGB", size)]], return_row_col_info=True)
        spelling = vision.spelling(*size)
        assert (spelling.count("_col_1>"), spelling.count("<row_1_")) == (cut["rows"][0][0], cut["cols"][0][0]), size


def huge():
    Image.new("1", (8000, 7000)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def test_openai_clients_send_data_urls_and_bad_ones_are_named(seeing, tmp_path):
    def data_url(data):
        return "data:image/png;base64," + base64.b64encode(data).decode()

    async def chat(*urls, text="What is <image>?", **more):
        parts = [{"type": "text", "text": text}, *({"type": "image_url", "image_url": {"url": url}} for url in urls)]
        messages = [{"role": "user", "content": parts}]
        return await sdk.chat.completions.create(model=seeing[2].name, messages=messages, max_tokens=8, **more)

    good = picture(40, 40)
    async with (
        start_cluster(tmp_path, seeing[2]) as cluster,
        serving_http(cluster.gateway) as web,
        openai_client(web) as sdk,
    ):
        reply = await chat(data_url(good), temperature=0)
        last = turn(api.ROLE_USER, "What is <image>?", good)
        direct = await generate(
            cluster.api, chat={"message": last.text, "images": last.images}, stopping={"max_tokens": 8}
        )
        assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (
            direct.text,
            direct.usage.prompt_tokens,
        )
        for urls, cause in [
            (["http://127.0.0.1:9/a.png"], "none is fetched"),
            (["data:image/png;base64,é"], "base64"),
            ([data_url(b"<svg/>")], "isn't PNG, JPEG"),
            ([data_url(good[:200])], "damaged"),
            ([data_url(huge())], "50,000,000 pixels"),
            ([data_url(good)] * 17, "number of images"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await chat(*urls)
        with pytest.raises(openai.BadRequestError, match="cut an image"):
            await chat(data_url(good), extra_body={"truncate_prompt_tokens": 12})


async def test_a_question_with_an_image_is_answered_from_a_bank(seeing, tmp_path):
    async with start_cluster(tmp_path, seeing[2], corpus=tiny.CORPUS, gateway={"encoders": tiny.ENCODERS}) as cluster:
        asked = {
            "routing": {"top_k": 2},
            "stopping": {"max_tokens": 12, "ignore_eos": True},
            "decoding": {"logprobs": 0},
        }
        first, second = [
            await ask(cluster.api, tiny.CORPUS[27], images=[{"data": picture(40, 40, seed)}], **asked)
            for seed in (0, 1)
        ]
        assert first.citations[0].number == 27
        assert first.choices[0].tokens[0].logprob != second.choices[0].tokens[0].logprob
        assert (await ask(cluster.api, "", images=[{"data": picture(9, 9)}], **asked)).usage.completion_tokens == 12


async def test_a_model_that_does_not_see_says_so(tmp_path):
    async with start_cluster(tmp_path, grpc=False) as cluster:
        with pytest.raises(InvalidArgument, match="takes no images"):
            await generate(cluster.api, chat={"message": "What is it?", "images": [{"data": picture(4, 4)}]})


@pytest.mark.long
async def test_a_pretrained_model_reads_a_sign(tmp_path):
    sign = Image.new("RGB", (800, 160), "white")
    ImageDraw.Draw(sign).text((40, 30), "HARBOUR 42", fill="black", font_size=90)
    sign.save(file := io.BytesIO(), "PNG")
    chat = {"message": "What does the sign say?", "images": [{"data": file.getvalue()}]}
    async with start_cluster(
        tmp_path, Checkpoint.open("HuggingFaceTB/SmolVLM-256M-Instruct"), kv_tokens=1024
    ) as cluster:
        assert "harbour" in (await generate(cluster.api, chat=chat, stopping={"max_tokens": 24})).text.lower()
