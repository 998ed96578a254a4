import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.ops.abn_cases import (
    DTYPES,
    MODES,
    TOLERANCE,
    arrange,
    assert_all_near,
    assert_near,
    draw,
    run_ours,
    run_torch,
)
from wsseg.ops import inplace_abn, use_backend
from wsseg.ops.abn.stem import stem_convolution, stem_pool

LAYOUTS = ["contiguous", "channels_last"]
# Between them: wide and narrow accesses, one tile and several, one launch and several, 2 to 5 dimensions.
SHAPES = [
    (3, 16, 4, 6),
    (2, 5, 7, 3),
    (7, 40),
    (2, 3, 11),
    (2, 8, 2, 3, 4),
    (2, 264, 3, 3),
    (3, 1, 112, 104),
    (5, 2, 37, 31),
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_mode_equals_batch_norm(device, dtype, layout):
    inputs = draw((3, 16, 4, 6), dtype)
    for (activation, exact), training, joined in itertools.product(MODES, [True, False], [False, True]):
        got = run_ours(inputs, device, layout, activation, exact, training, joined)
        expected = run_torch(inputs, activation, training, joined)
        assert_all_near(got, expected, TOLERANCE[dtype], (activation, exact, training, joined))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "sliced", "unaligned"])
def test_every_shape_equals_batch_norm(device, dtype, layout):
    for shape in SHAPES:
        inputs = draw(shape, dtype)
        for activation, joined in [("leaky_relu", False), ("relu", True)]:
            got = run_ours(inputs, device, layout, activation, False, joined=joined)
            expected = run_torch(inputs, activation, joined=joined)
            assert_all_near(got, expected, TOLERANCE[dtype], (shape, activation))


@given(
    shape=st.lists(st.integers(2, 9), min_size=2, max_size=5),
    mode=st.sampled_from(MODES),
    layout=st.sampled_from([*LAYOUTS, "sliced"]),
    training=st.booleans(),
    joined=st.booleans(),
)
def test_any_case_equals_batch_norm(shape, mode, layout, training, joined):
    torch.manual_seed(0)
    inputs = draw(shape, torch.float64)
    got = run_ours(inputs, "cpu", layout, *mode, training, joined)
    assert_all_near(got, run_torch(inputs, mode[0], training, joined), 1e-8)


def test_worked_by_hand(device):
    x = torch.tensor([[1.0], [3.0]], device=device)
    weight, bias, mean, variance = (torch.tensor([each], device=device) for each in (2.0, 1.0, 0.0, 1.0))
    out = inplace_abn(x, weight, bias, mean, variance, momentum=0.5, eps=0.0, activation_param=0.25)
    assert out.flatten().tolist() == [-0.25, 3.0]
    assert (mean.item(), variance.item()) == (1.0, 1.5)


@pytest.mark.parametrize("shape", [(0, 8, 4, 4), (2, 8, 0, 4), (0, 3)], ids=str)
def test_empty_input_changes_no_statistics(device, shape):
    inputs = draw(shape, torch.float32)
    for activation, training in itertools.product(["relu", "elu"], [True, False]):
        out, mean, variance, grad_x, *grads = run_ours(
            inputs, device, "contiguous", activation, False, training
        )
        assert out.shape == grad_x.shape == shape
        assert torch.equal(mean.cpu(), inputs[3]) and torch.equal(variance.cpu(), inputs[4])
        assert not any(each.any() for each in grads)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_variance_survives_a_large_mean_and_an_outlier(device, layout):
    x = torch.randn(4, 4, 32, 32) + 1000
    x[0, 0, 0, 0] = 0
    mean, variance = torch.zeros(4, device=device), torch.zeros(4, device=device)
    inplace_abn(arrange(x.to(device), layout), None, None, mean, variance, momentum=1.0)
    torch.testing.assert_close(variance.cpu().double(), x.double().var((0, 2, 3)), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", DTYPES[:3], ids=str)
def test_exact_mode_holds_for_zero_and_tiny_scales(device, dtype):
    inputs = draw((4, 8, 4, 4), dtype)
    inputs[1][:4] = torch.tensor([0.0, 1e-30, -1e-9, 1e-4])
    assert_all_near(
        run_ours(inputs, device, "channels_last", "relu", True), run_torch(inputs, "relu"), TOLERANCE[dtype]
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_gradients_stay_finite_where_inverting_fails(device, dtype):
    inputs = draw((4, 8, 4, 4), dtype)
    inputs[1][:5] = torch.tensor([0.0, 0.0, 1e-30, -1e-9, 1e-4])
    inputs[2][[0, 4, 5]] = inputs[2].new_tensor([0.0, -30.0, -30.0])
    for activation, joined in itertools.product(["leaky_relu", "elu", "identity"], [False, True]):
        results = run_ours(inputs, device, "contiguous", activation, False, joined=joined)
        assert all(each.isfinite().all() for each in results)


def test_derivative_at_zero_follows_torch(device):
    inputs = draw((4, 3, 2), torch.float32)
    inputs[1].zero_(), inputs[2].zero_()
    for activation, exact in MODES:
        got = run_ours(inputs, device, "contiguous", activation, exact)
        assert_near(got[-1], run_torch(inputs, activation)[-1], 1e-5, activation)


def test_nan_is_not_hidden_by_relu(device):
    x = torch.randn(4, 2, device=device)
    x[0, 0] = torch.nan
    out = inplace_abn(x, None, None, None, None, activation="relu")
    assert out[:, 0].isnan().all() and out[:, 1].isfinite().all()


@pytest.mark.parametrize(("activation", "exact"), MODES)
def test_gradcheck(device, activation, exact):
    x, weight, bias, mean, variance, residual, _ = (
        each.to(device) for each in draw((3, 2, 2), torch.float64)
    )

    def layer(x, weight, bias, residual=None, training=True):
        settings = {"activation": activation, "exact": exact, "residual": residual, "abs_weight": exact}
        return inplace_abn(x.clone(), weight, bias, mean.clone(), variance.clone(), training, **settings)

    leaves = [each.requires_grad_() for each in (x, weight, bias, residual)]
    assert torch.autograd.gradcheck(layer, leaves)
    assert torch.autograd.gradcheck(lambda *leaves: layer(*leaves, training=False), leaves[:3])


@pytest.mark.parametrize(
    ("layout", "invert", "training"), [("contiguous", False, True), ("channels_last", True, False)]
)
@pytest.mark.slow
def test_opcheck(device, layout, invert, training):
    x, weight, bias, mean, variance, residual, _ = (
        each.to(device) for each in draw((2, 8, 3, 4), torch.float32)
    )
    leaves = [each.requires_grad_() for each in (arrange(x, layout), weight, bias, residual)]
    running = (None, None) if training else (mean, variance)
    results = torch.library.opcheck(torch.ops.wsseg.abn.default, (*leaves, *running, 1e-5, 2, 0.1, invert))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("activation", "layout", "training", "joined"),
    [
        ("leaky_relu", "channels_last", True, False),
        ("relu", "contiguous", True, True),
        ("elu", "sliced", False, False),
    ],
)
@pytest.mark.slow
def test_compiles_whole_with_eager_gradients(device, activation, layout, training, joined):
    torch.compiler.reset()
    compiled = torch.compile(inplace_abn, fullgraph=True, backend="aot_eager")
    inputs = draw((2, 8, 3, 4), torch.float32)
    got = run_ours(inputs, device, layout, activation, False, training, joined, function=compiled)
    assert_all_near(got, run_ours(inputs, device, layout, activation, False, training, joined), 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_backward_runs_twice_with_the_same_bits(device, layout):
    inputs = [each.to(device) for each in draw((4, 8, 24, 24), torch.float32)]
    x, weight, bias, _, _, residual, grad = inputs
    leaves = [each.requires_grad_() for each in (x, weight, bias, residual)]
    grad = arrange(grad, layout)
    for activation, exact in MODES:
        settings = {"activation": activation, "exact": exact, "residual": residual}
        out, again = (inplace_abn(arrange(x, layout), weight, bias, None, None, **settings) for _ in range(2))
        before = [out.clone(), grad.clone()]
        first, second = (torch.autograd.grad(out, leaves, grad, retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, [again, out, grad, *first], [out, *before, *second]))


def test_output_overwrites_input_unless_exact(device):
    x = torch.randn(4, 3, 5, device=device)
    before = x.clone()
    assert inplace_abn(x, None, None, None, None, exact=True) is not x and torch.equal(x, before)
    assert inplace_abn(x, None, None, None, None).data_ptr() == x.data_ptr() and not torch.equal(x, before)


def test_leaves_views_and_the_residual_are_not_overwritten(device):
    base = torch.randn(4, 4, 4, device=device)
    leaf, before = base.clone().requires_grad_(), base.clone()
    inplace_abn(leaf, None, None, None, None)
    inplace_abn(base[:2], None, None, None, None)
    out = inplace_abn(base, None, None, None, None, residual=base)
    assert torch.equal(base, before) and torch.equal(leaf, before)
    assert_near(out, F.leaky_relu(F.batch_norm(base, None, None, training=True) + base), 1e-5)


def test_second_branch_gets_an_error_or_the_right_gradient(device):
    leaf = torch.randn(4, 3, 5, device=device, requires_grad=True)

    def gradient(layer):
        x = leaf * 2
        return torch.autograd.grad((x.sin() * layer(x)).sum(), leaf)[0]

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        gradient(lambda x: inplace_abn(x, None, None, None, None))
    expected = gradient(lambda x: F.leaky_relu(F.batch_norm(x, None, None, training=True)))
    assert_near(gradient(lambda x: inplace_abn(x, None, None, None, None, exact=True)), expected, 1e-5)


@pytest.mark.parametrize("use", [lambda x: x, torch.sin, lambda x: x[:1]], ids=["itself", "sin", "view"])
def test_using_the_input_after_it_was_overwritten_is_an_error(device, use):
    leaf = torch.randn(4, 3, 5, device=device, requires_grad=True)
    x = leaf * 2
    total = inplace_abn(x, None, None, None, None) + use(x)
    with pytest.raises(RuntimeError, match="overwrote its input.*exact=True"):
        total.sum().backward()


def test_second_derivatives_are_refused():
    x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(inplace_abn(x, None, None, None, None).sum(), x, create_graph=True)


def test_slope_zero_is_relu(device):
    inputs = draw((4, 8, 3, 3), torch.float32)

    def flat(*arguments, **settings):
        return inplace_abn(*arguments, activation_param=0, **settings)

    got = run_ours(inputs, device, "contiguous", "leaky_relu", False, function=flat)
    assert_all_near(got, run_torch(inputs, "relu"), 1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(3)}, r"x must have shape \(N, C, ...\).*got \(3,\)"),
        ({"x": torch.zeros(2, 3, dtype=torch.int64)}, "x must have one of the dtypes .* got torch.int64"),
        ({"x": torch.zeros(1, 3)}, "more than one value per channel"),
        ({"weight": torch.zeros(4)}, r"weight must have shape \(3,\), got \(4,\)"),
        ({"weight": torch.zeros(6)[::2]}, "weight must be contiguous"),
        ({"bias": torch.zeros(3, dtype=torch.float64)}, "bias must have .* got torch.float64"),
        ({"bias": torch.zeros(3, device="meta")}, "bias must be on cpu"),
        ({"running_mean": torch.zeros(3)}, "running_mean and running_var"),
        ({"training": False}, "running_mean and running_var"),
        ({"residual": torch.zeros(2, 1)}, r"residual must have shape \(2, 3\), got \(2, 1\)"),
        ({"residual": torch.zeros(2, 3).half()}, "residual must have .* got torch.float16"),
        ({"activation": "gelu"}, "activation must be one of .* got 'gelu'"),
        ({"activation_param": -0.1}, "activation_param .* got -0.1"),
    ],
)
def test_bad_arguments_are_named(change, message):
    arguments = {
        "x": torch.zeros(2, 3),
        "weight": None,
        "bias": None,
        "running_mean": None,
        "running_var": None,
    }
    with pytest.raises(ValueError, match=message):
        inplace_abn(**arguments | change)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", [*LAYOUTS, "sliced"])
def test_stem_pool_equals_max_pool_on_ties(device, dtype, layout):
    for shape in [(2, 16, 8, 6), (2, 3, 7, 9), (1, 8, 1, 1), (3, 8, 2, 5)]:
        x = torch.randint(-2, 3, shape).to(dtype).requires_grad_()
        expected = F.max_pool2d(x, 3, 2, 1)
        grad = torch.randint(-9, 9, expected.shape).to(dtype)
        out = stem_pool(arrange(x.to(device), layout))
        assert torch.equal(out.cpu(), expected)
        assert torch.equal(
            torch.autograd.grad(out, x, grad.to(device))[0], torch.autograd.grad(expected, x, grad)[0]
        )


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(8, 64, 56, 56), (4, 2048, 14, 14), (16, 24, 33, 35)], ids=str)
def test_kernels_equal_the_reference_on_a_full_grid(layout, shape):
    torch.manual_seed(0)
    inputs = draw(shape, torch.bfloat16)
    for activation, joined in [("leaky_relu", False), ("relu", True)]:
        with use_backend("reference"):
            expected = run_ours(inputs, "cuda", layout, activation, False, joined=joined)
        with use_backend("cuda"):
            got, again = (
                run_ours(inputs, "cuda", layout, activation, False, joined=joined) for _ in range(2)
            )
        for ours, same, theirs in zip(got, again, expected, strict=True):
            assert torch.equal(ours, same)
            assert (ours - theirs).float().norm() <= 5e-3 * theirs.float().norm()


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_more_than_two_to_the_31_elements(layout):
    if torch.cuda.mem_get_info()[0] < 24 * 2**30:
        pytest.skip("needs 24 GiB of free GPU memory")
    # Copies of one sample have that sample's statistics, output and input gradient.
    sample, grad = (arrange(torch.randn(1, 64, 256, 256, device="cuda").bfloat16(), layout) for _ in range(2))

    def last_sample(copies):
        x = torch.cat([sample] * copies).requires_grad_()
        out = inplace_abn(x, None, None, None, None, activation="relu")
        pooled = stem_pool(out)
        grad_pooled = torch.cat([arrange(grad[..., ::2, ::2], layout)] * copies)
        return pooled[-1].clone(), torch.autograd.grad(pooled, x, grad_pooled)[0][-1].clone()

    with use_backend("cuda"):
        for got, expected in zip(last_sample(520), last_sample(1), strict=True):
            assert_near(got, expected, 1e-2)
    torch.cuda.empty_cache()


@pytest.mark.parametrize("sides", [(1, 8), (9, 16), (12, 40)])
def test_the_stems_convolution_equals_conv2d(device, sides):
    x = (
        torch.randn(2, 3, *sides)
        .to(device, torch.float64, memory_format=torch.channels_last)
        .requires_grad_()
    )
    weight = torch.randn(5, 3, 7, 7).to(x).requires_grad_()
    got, expected = stem_convolution(x, weight), torch.conv2d(x, weight, None, 2, 3)
    grad = torch.randn_like(expected)
    assert got.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(
        *([out, *torch.autograd.grad(out, (x, weight), grad)] for out in (got, expected))
    )
    torch.testing.assert_close(stem_convolution(x.detach(), weight), expected)
