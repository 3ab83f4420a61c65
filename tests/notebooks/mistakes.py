"""For each exercise, a wrong answer that a student might give. Its check must refuse it."""

MISTAKES = {
    "01_devices_and_copies": [
        "fill = lambda buffer, batch: nbkit.to(batch.astype(np.float32), device)",
        "seconds_to_send = lambda size, pieces: pieces * (10e-6 + size / 10e9)",
    ],
    "02_sessions_and_caching": ["predicted_misses = 3", "reorder = lambda jobs: jobs[::-1]"],
    "03_reading_a_profile": [
        "head_flops = 256 * 256 * 96",
        "speedup = lambda profile, op, factor: 1 + profile.by('op')[0].share * (factor - 1)",
    ],
    "04_saving_weights": [
        "rescued = nbkit.load_weights('output/damaged.zarr', names=['layers.*'])",
        "average = lambda paths: nbkit.load_weights(paths[1])",
    ],
    "05_precision_and_tensorrt": [
        "quantize = lambda w: ((w / (scales := np.abs(w).max(axis=0) / 127)).astype(np.int8), scales)",
        "service = export.TensorRTConfig(max_batch_size=16, max_sequence_length=200)",
    ],
    "06_gradients_and_optimizers": [
        "slope = lambda name, index: 2 * exact[f'{name}.grad'][index]",
        "groups = [optim.Group(['middle.weight'], optim.SGD()), optim.Group(['last.weight'], optim.SGD(), lr=0.1)]",
    ],
    "07_attention_residuals": [
        "mix = lambda sources, query: np.average(sources, axis=0, weights=np.exp(sources @ query))",
        "count_sources = lambda index, block_size: index + 1",
    ],
    "08_fine_tuning": [
        "probabilities = lambda sentences: np.full((len(sentences), 4), 0.25)",
        "cheap = model.select(ndim=1) + ['classifier.weight']",
    ],
}
