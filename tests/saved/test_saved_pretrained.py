"""Real models trace with many harmless decisions. Their files take other sizes and paddings, and are right."""

import pytest
import torch
from torch import nn

import pytest_alma

pytestmark = [
    pytest.mark.pretrained,
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("torch_as_it_was"),
]

TEXT = ("the quick brown fox jumps over the lazy dog and runs far away into the deep dark wood " * 30).split()


def bert(transformers):
    name = "google-bert/bert-base-uncased"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)

    def batch(*words, **options):
        return dict(tokenizer([" ".join(TEXT[:n]) for n in words], padding=True, return_tensors="pt", **options))

    unseen = [batch(5), batch(1, add_special_tokens=False), batch(30, 30), batch(2, 70, 9, 1, 40), batch(400)]
    unseen.append(batch(3, 12, padding_side="left"))
    return transformers.AutoModel.from_pretrained(name), [batch(4, 9), batch(15, 3, 7)], unseen


def images(*shapes):
    return [{"pixel_values": torch.randn(batch, 3, height, width)} for batch, height, width in shapes]


def vit(transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("google/vit-base-patch16-224")
    return model, images((2, 224, 224), (3, 224, 224)), images((1, 224, 224), (5, 224, 224))


def resnet(transformers):
    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    return model, images((2, 96, 128), (3, 128, 160)), images((1, 224, 224), (17, 64, 48), (1, 20, 301), (2, 31, 31))


class Detector(nn.Module):
    def __init__(self, model, processor):
        super().__init__()
        self.model, self.processor, self.threshold = model, processor, 0

    def forward(self, pixel_values, target_sizes):
        outputs = self.model(pixel_values)
        return self.processor.post_process_object_detection(outputs, self.threshold, target_sizes)


def detr(transformers):
    """The checkpoint asks for timm's ResNet, which needs torchvision, so it gets the same layers of transformers."""
    name = "facebook/detr-resnet-50"
    backbone = transformers.ResNetConfig(out_features=["stage1", "stage2", "stage3", "stage4"])
    config = transformers.DetrConfig(backbone_config=backbone, num_labels=91)
    model, loaded = transformers.DetrForObjectDetection.from_pretrained(name, config=config, output_loading_info=True)
    assert all(".backbone." in key for key in loaded["missing_keys"])
    resnet = transformers.ResNetModel.from_pretrained("microsoft/resnet-50")
    assert not model.model.backbone.model.load_state_dict(resnet.state_dict(), strict=False).missing_keys

    def sized(*shapes):
        return [one | {"target_sizes": 3 * torch.tensor([one["pixel_values"].shape[2:]])} for one in images(*shapes)]

    detector = Detector(model, transformers.DetrImageProcessorPil())
    batches, unseen = sized((1, 96, 128), (1, 160, 100)), sized((1, 224, 300), (1, 65, 64), (1, 333, 90), (1, 20, 30))
    # Noise holds no object, so this leaves each image some of its boxes.
    with torch.no_grad():
        detector.threshold = min(float(detector.eval()(**one)[0]["scores"].quantile(0.9)) for one in batches + unseen)
    return detector, batches, unseen


@pytest.mark.parametrize("name", ["JIT_TRACE", "ONNX_CPU", "ONNX+DYNAMO_EXPORT", "OPENVINO", "EXPORT"])
@pytest.mark.parametrize("build", [bert, vit, resnet, detr])
def test_a_file_is_right_on_unseen_sizes_and_paddings(measure, tmp_path, build, name):
    import transformers

    torch.manual_seed(0)
    model, batches, unseen = build(transformers)
    result = measure(name, model, batches, dynamic_shapes=True, save=tmp_path, timeout=3000)
    print(*result.notes, result.snippet, sep="\n")
    saved = pytest_alma.load(result.artifact)
    for batch in unseen:
        with torch.no_grad():
            expected = torch.utils._pytree.tree_leaves(model.eval()(**batch))
        for got, wanted in zip(torch.utils._pytree.tree_leaves(saved(**batch)), expected, strict=True):
            assert wanted.numel()
            assert (got - wanted).float().norm() <= 1e-3 * wanted.float().norm()
