"""What every op promises, on the references and on the kernels."""

import subprocess
import sys

import pytest
import torch

from tests.ops.op_cases import CASES, DTYPES, TOLERANCE, arrange, assert_near, output_and_gradient
from wsseg import ops


def each_case(*names):
    return pytest.mark.parametrize("case", [CASES[name] for name in names or CASES], ids=names or list(CASES))


one_of_each = each_case("kl", "switch", "front_mean", "back_sum", "margin", "refine")
with_gradients = each_case(*(name for name, case in CASES.items() if case.differentiable))


def by_reference(case, inputs):
    with ops.use_backend("reference"):
        return output_and_gradient(case.run, inputs)


@pytest.mark.gpu
@each_case()
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_kernels_agree_with_references(case, dtype, gpu):
    for shape in case.shapes:
        inputs = case.inputs(gpu, dtype, shape)
        expected = by_reference(case, inputs)
        for layout in ("contiguous", "channels_last", "sliced", "cropped", "unaligned"):
            print(shape, layout)
            arranged = [arrange(x.detach(), layout).requires_grad_(x.requires_grad) for x in inputs]
            assert_near(output_and_gradient(case.run, arranged), expected, TOLERANCE[dtype])


@pytest.mark.gpu
@each_case("kl", "switch", "refine")
def test_kernels_take_mixed_dtypes_and_layouts(case, gpu):
    for first, rest in [
        (torch.bfloat16, torch.float32),
        (torch.float32, torch.float16),
        (torch.float32, torch.float64),
    ]:
        inputs = case.inputs(gpu, rest)
        inputs[0] = case.inputs(gpu, first, layout="channels_last")[0]
        tolerance = max(TOLERANCE[first], TOLERANCE[rest])
        assert_near(output_and_gradient(case.run, inputs), by_reference(case, inputs), tolerance)


@each_case()
def test_references_take_every_dtype_layout_and_empty_shape(case):
    for shape in [case.shapes[0], *(shape for shape in case.shapes if 0 in shape)]:
        for dtype, layout in zip(DTYPES, ["sliced", "channels_last", "unaligned", "cropped"], strict=True):
            inputs = case.inputs("cpu", dtype, shape, layout)
            exact = [x.detach().double().contiguous() if x.is_floating_point() else x for x in inputs]
            exact[0].requires_grad_(case.differentiable)
            got = [x.double() for x in output_and_gradient(case.run, inputs)]
            assert_near(got, output_and_gradient(case.run, exact), TOLERANCE[dtype])


@with_gradients
def test_gradcheck(case, device):
    first, *rest = case.inputs(device, torch.float64)
    assert torch.autograd.gradcheck(lambda x: case.run(x, *rest), [first])


@with_gradients
def test_backward_runs_twice_and_changes_nothing(case, device):
    inputs = case.inputs(device)
    out = case.run(*inputs)
    grad = torch.randn_like(out)
    watched = [*inputs, out, grad]
    before = [x.detach().clone() for x in watched]
    first, second = (torch.autograd.grad(out, inputs[0], grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)
    assert all(map(torch.equal, watched, before))


@each_case("switch", "refine")
def test_no_gradient_flows(case, device):
    assert not case.run(*[x.requires_grad_() for x in case.inputs(device)]).requires_grad


@one_of_each
def test_autocast_changes_nothing(case, device):
    inputs = case.inputs(device)
    with torch.autocast(device.type, torch.bfloat16):
        got = output_and_gradient(case.run, inputs)
    assert_near(got, output_and_gradient(case.run, inputs), 0)


@one_of_each
@pytest.mark.slow
def test_compiles_as_one_graph(case, device):
    torch.compiler.reset()
    inputs = case.inputs(device, layout="channels_last")
    backend = "inductor" if device.type == "cuda" else "aot_eager"  # Inductor takes minutes on the CPU.
    compiled = torch.compile(case.run, fullgraph=True, backend=backend)
    assert_near(output_and_gradient(compiled, inputs), output_and_gradient(case.run, inputs), 1e-6)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "case", "settings"),
    [
        ("balanced_kl", "kl", (0.5, True)),
        ("cpg_switch", "switch", (0.7, 0.1)),
        ("reduce", "front_mean", (True, True)),
        ("multilabel_margin_loss", "margin_multi_hot", ("mean",)),
        ("refine_masks", "refine", (2, [1, 2])),
    ],
)
def test_opcheck(op, case, settings, gpu):
    inputs = CASES[case].inputs(gpu, torch.bfloat16, layout="channels_last")
    torch.library.opcheck(getattr(torch.ops.wsseg, op).default, (*inputs, *settings))


@pytest.mark.gpu
@each_case()
def test_same_bits_from_a_cuda_graph_and_no_waiting(case, gpu):
    """A replay follows new inputs only if every launch went to the capturing stream."""
    inputs = case.inputs(gpu, shape=max(case.shapes, key=lambda shape: torch.Size(shape).numel()))
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = output_and_gradient(case.run, inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    slots = [torch.zeros_like(x).requires_grad_(x.requires_grad) for x in inputs]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        graph.capture_begin()
        got = output_and_gradient(case.run, slots)
        graph.capture_end()
    for slot, x in zip(slots, inputs, strict=True):
        slot.detach().copy_(x.detach())
    for _ in range(3):
        graph.replay()
        assert all(map(torch.equal, got, expected))


@pytest.mark.gpu
def test_a_second_derivative_of_a_kernel_is_refused(gpu):
    logits, targets = CASES["kl"].inputs(gpu)
    (grad,) = torch.autograd.grad(ops.balanced_kl(logits, targets).sum(), logits, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        grad.sum().backward()


@pytest.mark.gpu
def test_bad_indices_trip_a_device_assertion():
    """An assertion ends its process's use of the GPU, so each has a process of its own."""
    calls = {
        "lengths must lie": "ops.reduce_back_sum(x, 1, torch.tensor([5]).cuda())",
        "targets must lie": "ops.multilabel_margin_loss(x, torch.tensor([[1, 2**32, -1, 0]]).cuda())",
    }
    script = (
        "import torch\nfrom wsseg import ops\nx = torch.ones(1, 4).cuda()\n"
        "with ops.use_backend('cuda'): {}.cpu()"
    )
    processes = [
        subprocess.Popen([sys.executable, "-c", script.format(call)], stderr=subprocess.PIPE, text=True)
        for call in calls.values()
    ]
    for message, process in zip(calls, processes, strict=True):
        assert message in process.communicate()[1]
        assert process.returncode != 0


PLANES, TABLE, META = torch.zeros(2, 3, 4, 5), torch.zeros(2, 3), torch.zeros(2, 3, 4, 5, device="meta")


@pytest.mark.parametrize(
    ("op", "arguments", "message"),
    [
        (ops.balanced_kl, (TABLE, TABLE), r"logits must have shape \(N, C, H, W\), got \(2, 3\)"),
        (
            ops.balanced_kl,
            (PLANES, PLANES[:1]),
            r"targets must have shape \(2, 3, 4, 5\), got \(1, 3, 4, 5\)",
        ),
        (
            ops.balanced_kl,
            (PLANES, PLANES.long()),
            "targets must have one of the dtypes float32.* got torch.int64",
        ),
        (ops.balanced_kl, (PLANES, META), "targets must be on cpu.* got meta"),
        (ops.balanced_kl, (PLANES, PLANES.numpy()), "targets must be a tensor, got ndarray"),
        (ops.balanced_kl, (PLANES, PLANES, 0.5, "kl"), "form must be one of bernoulli, foreground, got 'kl'"),
        (ops.cpg_switch, (PLANES, META, TABLE, TABLE, TABLE), "mask_logits must be on cpu"),
        (ops.cpg_switch, (PLANES, PLANES, TABLE, TABLE, TABLE.T), r"scores must have shape \(2, 3\)"),
        (ops.cpg_switch, (PLANES, PLANES, TABLE.int(), TABLE, TABLE), "loss must have one of the dtypes"),
        (ops.reduce_front_sum, (TABLE.int(),), "x must have one of the dtypes"),
        (ops.reduce_front_sum, (TABLE, 3), "num_reduce_dims must be a whole number from 0 to 2 .* got 3"),
        (ops.reduce_back_sum, (TABLE, -1), "num_reduce_dims .* got -1"),
        (ops.reduce_back_sum, (TABLE, 1, TABLE[0].long()), r"lengths must have shape \(2,\), got \(3,\)"),
        (ops.reduce_front_mean, (TABLE, 1, TABLE[0]), "lengths must have one of the dtypes int32, int64"),
        (ops.multilabel_margin_loss, (PLANES, PLANES.long()), r"scores must have shape \(C,\) or \(N, C\)"),
        (ops.multilabel_margin_loss, (TABLE, TABLE), "targets must have one of the dtypes int64, bool"),
        (
            ops.multilabel_margin_loss,
            (TABLE, TABLE.long(), "avg"),
            "reduction must be one of mean, sum, none",
        ),
        (ops.refine_masks, (PLANES[:, :1], PLANES), r"image must have shape \(2, 3, 4, 5\)"),
        (ops.refine_masks, (PLANES, PLANES, -1), "iterations must be .* got -1"),
        (ops.refine_masks, (PLANES, PLANES, 1, ()), "dilations must be"),
        (ops.refine_masks, (PLANES, PLANES, 1, (1, 0)), r"dilations must be .* got \(1, 0\)"),
        (ops.refine_masks, [torch.zeros(1).expand(1, 3, 2**15, 2**15)] * 2, r"2\^28 pixels"),
    ],
)
def test_wrong_arguments_are_named(op, arguments, message):
    with pytest.raises(ValueError, match=message):
        op(*arguments)
