import copy

import pytest
import torch
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet, conv1x1

from tests.ops.abn_cases import assert_near, saved_bytes
from wsseg.nn import InPlaceABN, convert_batchnorm, revert_batchnorm
from wsseg.ops import use_backend
from wsseg.ops.abn import convolutions


def as_if_pretrained(model, tiny_scales=True):
    """Trained scales are often negative, tiny or zero."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data.uniform_(0.5, 1)[::3].neg_()
            if tiny_scales:
                layer.weight.data[:2] = torch.tensor([0, 1e-12])
            layer.bias.data.normal_(0, 0.3)
            layer.running_mean.normal_(0, 0.1)
            layer.running_var.uniform_(0.5, 2)
    return model


def small_resnet(block=Bottleneck, tiny_scales=True):
    """torchvision's stem, then blocks with a stride, with none, and with a dilation."""
    with torch.device("meta"):
        model = ResNet(block, [1, 1, 1, 1])
    width = 8 * block.expansion
    model.conv1, model.bn1 = nn.Conv2d(3, 16, 7, 2, 3, bias=False), nn.BatchNorm2d(16)
    model.layer1 = block(16, 8, 2, nn.Sequential(conv1x1(16, width, 2), nn.BatchNorm2d(width)))
    model.layer2 = block(width, 8, dilation=2 if block is Bottleneck else 1)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(width, 5)
    return as_if_pretrained(model, tiny_scales)


def step(model, images):
    images = images.clone().requires_grad_()
    model.zero_grad()
    logits = model(images)
    logits.float().square().sum().backward()
    grads = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    return {"logits": logits, "images": images.grad, **grads, **dict(model.named_buffers())}


def assert_same_step(ours, plain, images, tolerance=1e-9):
    got, expected = step(ours, images), step(plain, images)
    assert [name.removeprefix("_orig_mod.") for name in got] == list(expected)
    for name, each in zip(expected, got.values(), strict=True):
        assert_near(each, expected[name], tolerance, name)


def images_on(device, dtype=torch.float64):
    return torch.randn(3, 3, 34, 30, dtype=dtype, device=device)


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
@pytest.mark.parametrize("recompute", [True, False])
@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_converted_and_reverted_resnets_equal_the_original(device, block, recompute, memory_format):
    plain = small_resnet(block).to(device, torch.float64, memory_format=memory_format)
    ours = convert_batchnorm(copy.deepcopy(plain), recompute=recompute)
    assert not any(isinstance(layer, nn.BatchNorm2d | nn.ReLU) for layer in ours.modules())
    assert list(ours.state_dict()) == list(plain.state_dict())
    images = images_on(device).contiguous(memory_format=memory_format)
    assert_same_step(ours, plain, images)
    assert_same_step(ours.eval(), plain.eval(), images)
    assert repr(revert_batchnorm(ours)) == repr(plain)
    assert_same_step(ours, plain, images)


@pytest.mark.slow
def test_resnet50_equals_the_original_in_under_half_the_memory():
    torch.manual_seed(0)
    plain = as_if_pretrained(
        ResNet(Bottleneck, [3, 4, 6, 3], replace_stride_with_dilation=[False, False, True])
    )
    ours = convert_batchnorm(copy.deepcopy(plain.eval()), recompute=True)
    images = torch.randn(1, 3, 32, 32)
    assert_same_step(ours, plain, images, 1e-3)
    assert saved_bytes(lambda: ours(images))[0] < 0.5 * saved_bytes(lambda: plain(images))[0]


def test_autocast_is_as_close_to_float32_as_plain_layers_are(device):
    full = small_resnet().to(device, memory_format=torch.channels_last)
    plain, ours = copy.deepcopy(full), convert_batchnorm(copy.deepcopy(full), recompute=True)
    images = images_on(device, torch.float32).contiguous(memory_format=torch.channels_last)
    expected = step(full, images)
    with torch.autocast(device.type, torch.bfloat16):
        results = [step(model, images) for model in (ours, plain)]
    errors = [sum((result[name] - expected[name]).float().norm() for name in expected) for result in results]
    assert results[0]["logits"].dtype == torch.bfloat16 and errors[0] < 1.5 * errors[1]


def test_gradient_seeds_run_backward_twice_to_the_image_alone(device):
    plain = small_resnet().to(device, torch.float64).eval().requires_grad_(False)
    ours = convert_batchnorm(copy.deepcopy(plain), recompute=True)
    images = images_on(device).requires_grad_()
    logits = ours(images), plain(images)
    for index in (0, 1):
        got, expected = (
            torch.autograd.grad(each[:, index].sum(), images, retain_graph=True)[0] for each in logits
        )
        assert_near(got, expected, 1e-9)


@pytest.mark.parametrize("frozen", ["conv", "bn", "layer1", "downsample"])
def test_partly_frozen_models(frozen):
    plain = small_resnet().double()
    for name, parameter in plain.named_parameters():
        parameter.requires_grad_(frozen not in name)
    assert_same_step(convert_batchnorm(copy.deepcopy(plain), recompute=True), plain, images_on("cpu"))


def test_the_stem_can_be_called_piece_by_piece():
    plain = small_resnet().double()
    ours, images = convert_batchnorm(copy.deepcopy(plain)), images_on("cpu")
    got, expected = (model.relu(model.bn1(model.conv1(images))) for model in (ours, plain))
    assert_near(got, expected, 1e-9)
    assert_near(ours.maxpool(got), plain.maxpool(expected), 1e-9)


def test_hooks_inside_a_block_still_fire():
    plain = small_resnet().double()
    ours, seen = convert_batchnorm(copy.deepcopy(plain)), []
    ours.layer1.conv2.register_forward_hook(lambda _layer, _inputs, out: seen.append(out.shape))
    assert_same_step(ours, plain, images_on("cpu"))
    assert seen == [(3, 8, 5, 4)]


def test_a_hook_on_a_blocks_relu_sees_the_same_outputs_and_gradients():
    plain = small_resnet().double()
    ours, images, seen = convert_batchnorm(copy.deepcopy(plain)), images_on("cpu"), []
    for model in (ours, plain):
        outputs = []
        model.layer2.relu.register_forward_hook(lambda _layer, _inputs, out, to=outputs: to.append(out))
        gradients = torch.autograd.grad(model(images).square().sum(), outputs)
        seen.append([*outputs, *gradients])
    assert len(seen[0]) == 6
    for got, expected in zip(*seen, strict=True):
        assert_near(got, expected, 1e-9)


def test_a_block_that_is_hooked_already_is_left_and_named():
    model = small_resnet()
    model.layer2.relu.register_forward_hook(lambda *_: None)
    with pytest.warns(UserWarning, match="3, such as 'layer2.bn1': .* carries a hook"):
        assert type(convert_batchnorm(model).layer2) is Bottleneck


def with_a_head():
    head = nn.Sequential(
        nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 1), InPlaceABN(4), InPlaceABN(4, affine=False)
    )
    return nn.Sequential(convert_batchnorm(small_resnet()), head).eval()


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_points_to_revert_and_works_after_it():
    model, images = with_a_head(), images_on("cpu", torch.float32)
    expected = model(images)
    with pytest.raises(RuntimeError, match="revert_batchnorm"):
        torch.jit.script(model)
    assert_near(torch.jit.script(revert_batchnorm(model))(images), expected, 1e-5)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.slow
def test_a_converted_model_exports_to_onnx(dynamo):
    runtime = pytest.importorskip("onnxruntime")
    model, images = with_a_head(), images_on("cpu", torch.float32)
    torch.onnx.export(model, (images,), "model.onnx", input_names=["x"], dynamo=dynamo)
    (got,) = runtime.InferenceSession("model.onnx").run(None, {"x": images.numpy()})
    assert_near(torch.from_numpy(got), model(images), 1e-5)


def test_leaky_conversion_overwrites_and_reverts_to_leaky_layers(device):
    ours = convert_batchnorm(
        small_resnet(tiny_scales=False).to(device, torch.float64), activation="leaky_relu"
    )
    assert not any(layer.exact for layer in ours.modules() if isinstance(layer, InPlaceABN))
    plain = revert_batchnorm(copy.deepcopy(ours))
    assert type(plain.relu) is type(plain.layer1.relu) is nn.LeakyReLU
    assert_same_step(ours, plain, images_on(device))


def test_sequential_pairs_are_fused_and_the_unknown_is_left():
    shared = nn.ReLU()
    plain = nn.Sequential(
        *(
            nn.Conv2d(3, 4, 1),
            nn.BatchNorm2d(4),
            shared,
            nn.Conv2d(4, 4, 3),
            nn.BatchNorm2d(4),
            nn.GELU(),
            shared,
        ),
        *(nn.BatchNorm2d(4), nn.ELU(alpha=2), nn.BatchNorm2d(4), nn.ELU(), nn.Flatten(2)),
        *(nn.BatchNorm1d(4), nn.LeakyReLU(0.2), nn.Conv1d(4, 2, 3)),
    ).double()
    with pytest.warns(UserWarning, match=r"3 ABN layers, 2 batch norms left.\s+1, such as '4': .* GELU"):
        ours = convert_batchnorm(convert_batchnorm(copy.deepcopy(plain)))
    assert [index for index, layer in enumerate(ours) if isinstance(layer, InPlaceABN)] == [1, 9, 12]
    assert_same_step(ours, plain, images_on("cpu"), 1e-7)
    assert repr(revert_batchnorm(ours)) == repr(plain)


def test_conversion_keeps_the_optimisers_parameters():
    model = small_resnet()
    before = list(model.parameters())
    assert all(a is b for a, b in zip(before, convert_batchnorm(model).parameters(), strict=True))


def test_revert_leaves_only_torch_ops():
    head = nn.Sequential(nn.Unflatten(1, (5, 1, 1)), nn.Conv2d(5, 4, 1), InPlaceABN(4, activation="elu"))
    ours = nn.Sequential(convert_batchnorm(small_resnet()), head).double()
    plain = revert_batchnorm(copy.deepcopy(ours))
    assert list(plain.state_dict()) == list(ours.state_dict())
    assert_same_step(ours, plain, images_on("cpu"), 1e-6)
    assert "wsseg::" not in str(torch.jit.trace(plain.eval(), images_on("cpu")).inlined_graph)


@pytest.mark.slow
def test_converted_resnet_compiles_whole(device):
    plain = small_resnet().to(device, torch.float64)
    ours = torch.compile(convert_batchnorm(copy.deepcopy(plain)), fullgraph=True, backend="aot_eager")
    assert_same_step(ours, plain, images_on(device))


def test_fused_and_plain_models_converge_alike():
    torch.manual_seed(0)
    plain = small_resnet().double()
    images, labels, curves = images_on("cpu"), torch.arange(3), []
    for model in (convert_batchnorm(copy.deepcopy(plain)), plain):
        optimiser, losses = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9), []
        for _ in range(12):
            optimiser.zero_grad()
            losses.append(nn.functional.cross_entropy(model(images), labels))
            losses[-1].backward()
            optimiser.step()
        curves.append(torch.stack(losses))
    assert_near(*curves, 1e-7)
    assert curves[0][-1] < curves[0][0] / 2


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("whole_model", [False, True])
@pytest.mark.parametrize(("channels", "planes"), [(64, 16), (24, 16), (5, 3)])
def test_pointwise_convolutions_by_cublas_equal_torchs(
    gpu, monkeypatch, dtype, whole_model, channels, planes
):
    torch.manual_seed(0)
    width = 4 * planes
    shortcut = None if channels == width else nn.Sequential(conv1x1(channels, width), nn.BatchNorm2d(width))
    block = as_if_pretrained(Bottleneck(channels, planes, 1, shortcut), tiny_scales=False)
    block = block.to(gpu, dtype if whole_model else None, memory_format=torch.channels_last)
    x = torch.randn(3, channels, 9, 7).to(gpu, dtype, memory_format=torch.channels_last)

    def results():
        with torch.autocast("cuda", dtype, enabled=not whole_model):
            return [
                step(convert_batchnorm(copy.deepcopy(block), recompute=each), x) for each in (True, False)
            ]

    assert convolutions.Convolutions(x).blas or torch.cuda.get_device_capability() < (8, 0)
    by_cublas = results()
    monkeypatch.setattr(convolutions, "_has_bfloat16_products", lambda device: False)
    for got, expected in zip(by_cublas, results(), strict=True):
        for name in expected:
            assert got[name].dtype == expected[name].dtype
            assert_near(got[name], expected[name], 0.05, name)


def assert_replays_from_a_cuda_graph(gradients, x, tolerance):
    """Also that `gradients()`, a function of `x`, never waits for the GPU."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        gradients()
        with torch.cuda.graph(graph, stream=stream):
            replayed = gradients()
        x.normal_()
        graph.replay()
        torch.cuda.set_sync_debug_mode("error")
        try:
            expected = gradients()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        for got, each in zip(replayed, expected, strict=True):
            assert_near(got, each, tolerance)
    torch.cuda.current_stream().wait_stream(stream)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [None, "leaky_relu"])
def test_a_step_never_waits_and_replays_from_a_cuda_graph(activation, dtype):
    torch.manual_seed(0)
    model = convert_batchnorm(small_resnet(tiny_scales=False), activation=activation)
    model = model.to("cuda", dtype, memory_format=torch.channels_last)
    images = images_on("cuda", dtype).contiguous(memory_format=torch.channels_last)

    def gradients():
        return torch.autograd.grad(model(images).square().sum(), list(model.parameters()))

    with use_backend("cuda"), torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert_replays_from_a_cuda_graph(gradients, images, 1e-5)
    assert model.bn1.num_batches_tracked == 3


def test_the_stem_and_the_last_pooling_equal_the_plain_ones_under_autocast(device):
    plain = small_resnet().to(device, memory_format=torch.channels_last)
    ours = convert_batchnorm(copy.deepcopy(plain))
    images = torch.randn(3, 3, 33, 32).to(device, memory_format=torch.channels_last)
    results = []
    for model in (ours, plain):
        with torch.autocast(images.device.type, torch.bfloat16):
            maps = model.conv1(images)
            pooled = model.avgpool(maps)
        results.append([maps, pooled, *torch.autograd.grad(pooled.square().sum(), model.conv1.weight)])
    for got, expected in zip(*results, strict=True):
        assert got.dtype == expected.dtype
        assert_near(got, expected, 0.03)
