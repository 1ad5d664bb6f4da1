"""JAX, through torchax."""

from ...conversions.step import DYNAMO_MODULES, Backend, Form, Package, Step

# Left alone, JAX looks for a TPU by asking the cloud's metadata server, and torchax turns on usage reports.
_ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0"}
_JAX_RELEASES = ">=0.6.2,<0.11"

_RECIPE = """\
import os
os.environ.update(JAX_PLATFORMS="{device}".partition(":")[0], PJRT_NPROC="{threads}")
os.environ["ENABLE_RUNTIME_UPTIME_TELEMETRY"] = "0"
import jax, torchax.export
jax.config.update("jax_enable_x64", True)
torch.backends.mha.set_fastpath_enabled(False)
with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
    weights, function = torchax.export.exported_program_to_jax(torch.export.export(model, args, kwargs))
jitted, keywords = jax.jit(function), list(kwargs)
def model(*args, **kwargs):
    leaves = torch.utils._pytree.tree_leaves([args, [kwargs[name] for name in keywords]])
    arrays = [jax.dlpack.from_dlpack(x.contiguous()) if torch.is_tensor(x) else None for x in leaves]
    return jax.block_until_ready(jitted(weights, arrays))
"""

STEPS = (
    Step(
        "JAX",
        Backend("jax.runtime", "convert"),
        "`torch.export`, then a jitted JAX function by torchax",
        devices=("cpu", "cuda"),
        packages=(
            Package("torchax", "jax", ">=0.0.7,<0.0.14"),
            Package("jax", "jax", _JAX_RELEASES),
            Package("jax-cuda12-plugin", "jax-gpu", _JAX_RELEASES, ("cuda",), alternatives=("jax-cuda13-plugin",)),
        ),
        torch="<2.13",  # torchax lists the overloads for named tensors, which that release dropped
        produces=Form.FINISHED,
        fixes_shapes=True,
        has_file=False,
        recipe=_RECIPE,
        recipe_alone=True,
        preload=DYNAMO_MODULES,
        environment=_ENVIRONMENT,
    ),
)
