"""onnxruntime-genai."""
