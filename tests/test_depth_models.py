"""Skipping blocks of real models equals building the model without them."""

import copy

import pytest
import timm
import torch
import torchvision
import transformers

from sbloader import DepthScheduler

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
TOKENS = torch.arange(12).view(2, 6)
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2}


def build_vit():
    model = torchvision.models.VisionTransformer(32, 8, 3, 2, 16, 32, num_classes=5)
    torch.nn.init.normal_(
        model.heads.head.weight
    )  # zero-initialized, it would make all outputs equal
    return model


def make_resnet_factory(block):
    return lambda: torchvision.models.ResNet(block, [2, 1, 1, 1], num_classes=5)


MODELS = {
    "resnet, basic": (
        make_resnet_factory(torchvision.models.resnet.BasicBlock),
        "layer1.1",
        IMAGES,
    ),
    "resnet, bottleneck": (
        make_resnet_factory(torchvision.models.resnet.Bottleneck),
        "layer1.1",
        IMAGES,
    ),
    "vit": (build_vit, "encoder.layers.encoder_layer_1", IMAGES),
    "timm": (
        lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=3),
        "blocks.0",
        IMAGES,
    ),
    "bert": (
        lambda: transformers.BertForSequenceClassification(
            transformers.BertConfig(intermediate_size=32, **SIZES)
        ),
        "bert.encoder.layer.2",
        TOKENS,
    ),
    "gpt2": (
        lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES)),
        "transformer.h.0",
        TOKENS,
    ),
    "llama": (
        lambda: transformers.LlamaForCausalLM(
            transformers.LlamaConfig(intermediate_size=32, **SIZES)
        ),
        "model.layers.1",
        TOKENS,
    ),
}


def compute_logits(model, inputs):
    torch.manual_seed(1)
    output = model(inputs)
    return getattr(output, "logits", output)


def copy_without_block(model, name):
    parent, _, key = name.rpartition(".")
    smaller = copy.deepcopy(model)
    del smaller.get_submodule(parent)._modules[key]
    container = smaller.get_submodule(parent)
    container._modules = {str(n): module for n, module in enumerate(container._modules.values())}
    return smaller


@pytest.mark.parametrize("name", MODELS)
def test_a_real_model_runs_without_the_block(name):
    factory, block, inputs = MODELS[name]
    model = factory().train()
    if name in ("bert", "gpt2"):
        model.gradient_checkpointing_enable()
    full_depth, smaller = copy.deepcopy(model), copy_without_block(model, block)
    DepthScheduler(model, [block], epochs=2).set_epoch(0)
    assert torch.equal(compute_logits(model.eval(), inputs), compute_logits(smaller.eval(), inputs))
    output = compute_logits(model.train(), inputs)
    assert torch.equal(output, compute_logits(smaller.train(), inputs))
    assert not torch.allclose(output, compute_logits(full_depth.train(), inputs))
    output.sum().backward()
    for key, parameter in model.named_parameters():
        assert (parameter.grad is None) == key.startswith(f"{block}.")
    full_depth.load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", ["resnet, basic", "gpt2", "llama"])
def test_a_real_model_compiles_once_per_phase(name):
    torch.compiler.reset()
    factory, block, inputs = MODELS[name]
    graphs, model = [], factory().train()
    compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    scheduler = DepthScheduler(model, [block], epochs=4, schedule="alternate")
    for epoch in [0, 0, 1, 2, 3]:
        scheduler.set_epoch(epoch)
        assert torch.allclose(
            compute_logits(compiled, inputs), compute_logits(model, inputs), atol=1e-5
        )
    assert len(graphs) == 2


def test_generation_with_a_cache_works_in_a_predictor_epoch():
    factory, block, inputs = MODELS["llama"]
    model = factory().eval()
    smaller = copy_without_block(model, block)
    DepthScheduler(model, [block], epochs=2).set_epoch(0)
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    expected = smaller.generate(inputs, use_cache=False, **options).logits
    torch.testing.assert_close(model.generate(inputs, **options).logits, expected)


@pytest.mark.parametrize("block", ["layer1.0", "layer2.0", "maxpool.x"])
def test_resnet_50s_first_blocks_raise_at_construction(block):
    with pytest.raises(ValueError, match=block):
        DepthScheduler(MODELS["resnet, bottleneck"][0](), [block], epochs=2)
