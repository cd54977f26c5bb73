// Runs every format and a small model through the kernel, and prints the results, for machines that have no Python.
#include <stdio.h>

#include "layers.c"

enum { WIDTH = 96, HEAD = 24, INNER = 72, WORDS = 45, PROMPT = 21, MANY = 41, NODES = 4, SLOTS = 32, THREADS = 3 };

static float *random_floats(i64 count, float size) {
    static uint32_t state = 1;
    float *out = malloc(count * sizeof(float));
    for (i64 i = 0; i < count; i++) out[i] = size * ((int)((state = state * 1664525 + 1013904223) >> 24) - 128) / 128;
    return out;
}

static void *zeros(i64 bytes) { return memset(allocate(bytes), 0, bytes); }

static Matrix random_matrix(i64 outputs, i64 inputs, int format) {
    const i64 panels = CEILING(outputs, PANEL), room = 8;
    float *w = random_floats(outputs * inputs, 0.25f);
    Matrix m = {.outputs = outputs, .inputs = inputs, .format = format, .bias = random_floats(outputs, 0.1f)};
    m.panels = zeros(panels * panel_bytes(&m)), m.scales = zeros(panels * PANEL * sizeof(float));
    uint16_t *bfloats = malloc(outputs * inputs * 2), *halves = (uint16_t *)m.panels;
    if (format == TWELVE) w[5] = 0x1p-40f;  // becomes a correction
    for (i64 i = 0; i < outputs * inputs; i++) bfloats[i] = bits_of(w[i]) >> 16;
    if (format == TWELVE) {
        i64 *starts = zeros((panels + 1) * sizeof(i64));
        m.corrections = zeros(panels * room * sizeof(Correction)), m.starts = starts;
        pack_twelve(&m, starts + 1, room, bfloats, THREADS);
        for (i64 p = 0; p < panels; p++) starts[p + 1] += starts[p];
    } else if (is_grouped(&m)) {
        const Matrix exact = random_matrix(outputs, inputs, TWELVE);
        quantize(&m, &exact, THREADS);
    } else {
        for (i64 i = 0; i < outputs * inputs; i++) {
            const i64 at = (i / inputs / PANEL * inputs + i % inputs) * PANEL + i / inputs % PANEL;
            const uint32_t small = bits_of(w[i] * 0x1p-112f);  // has float16's exponent
            if (format == FLOAT32) ((float *)m.panels)[at] = w[i];
            else halves[at] = format == BFLOAT16 ? bfloats[i] : (small >> 16 & 0x8000) | (small >> 13 & 0x7fff);
        }
    }
    return m;
}

static void print(const char *what, int format, const float *values, i64 count) {
    printf("%s %d", what, format);
    for (i64 i = 0; i < count; i++) printf(" %.9g", values[i]);
    printf("\n");
}

static void run_products(int format) {
    Matrix m = random_matrix(WORDS, WIDTH, format);
    m.loras = &(Lora){random_floats(5 * WIDTH, 0.2f), random_floats(WORDS * 5, 0.2f), 5, 2}, m.lora_count = 1;
    float *x = random_floats(MANY * WIDTH, 2), y[MANY * WORDS];
    for (i64 rows = 1; rows <= PROMPT; rows++) {
        linear(y, x, rows, &m, THREADS, IN_ORDER);
        print("first-row", format, y, WORDS), print("last-row", format, y + (rows - 1) * WORDS, WORDS);
    }
    linear(y, x, MANY, &m, THREADS, is_grouped(&m) ? UNROUNDED : ANY_ORDER);
    print("many-rows", format, y, MANY * WORDS);
    linear(y, x, MANY, &m, THREADS, ROUNDED);
    print("rounded", format, y, MANY * WORDS);
}

static void run_model(int format) {
#define MATRIX(outputs, inputs) random_matrix(outputs, inputs, format)
    Layer layer = {.head_size = HEAD, .key_heads = 2, .rotated = HEAD, .rotation_stride = HEAD, .has_gelu = format % 2};
    layer.epsilon = 1e-5f, layer.scaling = 0.2f, layer.branch_scale = 1;
    layer.query = MATRIX(WIDTH, WIDTH), layer.key = MATRIX(2 * HEAD, WIDTH), layer.value = MATRIX(2 * HEAD, WIDTH);
    layer.output = MATRIX(WIDTH, WIDTH), layer.gate = MATRIX(INNER, WIDTH), layer.up = MATRIX(INNER, WIDTH);
    layer.down = MATRIX(WIDTH, INNER), layer.attention_norm = layer.mlp_norm = random_floats(WIDTH, 1);
    Model model = {.layers = &layer, .norm = layer.mlp_norm, .depth = 1, .embedding_scale = 1};
    model.embedding = model.lm_head = MATRIX(WORDS, WIDTH);

    i64 positions[PROMPT + 1];
    for (i64 i = 0; i <= PROMPT; i++) positions[i] = i;
    PassLayout cache = {.batch = 1, .extent = SLOTS, .head_stride = SLOTS * HEAD, .rotations = random_floats(SLOTS * HEAD, 1)};
    cache.keys = zeros(2 * SLOTS * HEAD * sizeof(float)), cache.values = zeros(2 * SLOTS * HEAD * sizeof(float));
    PassLayout prompt = cache;
    prompt.tokens = PROMPT, prompt.positions = prompt.slots = positions, prompt.prefix = positions + 1;
    float *hidden = random_floats(PROMPT * WIDTH, 1), *states = zeros(SLOTS * WIDTH * sizeof(float)), logits[NODES * WORDS];
    run_layers(&layer, 1, hidden, &prompt, 0, THREADS, ANY_ORDER);
    print("prompt", format, hidden, PROMPT * WIDTH);

    Tree tree = {.cache = cache, .exits = states, .finals = states, .slots = SLOTS, .lengths = positions + PROMPT};
    tree.cache.nodes = NODES, tree.tokens = (i64[]){3, 44, 0, 17}, tree.parents = (i64[]){0, 0, 0, 2};
    run_rest(&model, &tree, 0, THREADS, logits);
    print("tree", format, logits, NODES * WORDS);
}

int main(void) {
    const int formats[] = {BFLOAT16, FLOAT16, FLOAT32, TWELVE, INT8, INT4};
    for (int i = 0; i < 6; i++) run_products(formats[i]), run_model(formats[i]);
    return 0;
}
