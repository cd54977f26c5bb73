// Runs every format and a small model through the kernel, and prints the results, for machines that have no Python.
#include <stdio.h>

#include "kernel.c"

enum { WIDTH = 96, HEAD = 24, INNER = 72, WORDS = 45, PROMPT = 21, MANY = 70, NODES = 4, SLOTS = 32, THREADS = 3 };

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
        quantize(&m, &exact, NULL, THREADS);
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
    linear(y, x, MANY, &m, THREADS, IN_ORDER);
    print("first-row", format, y, WORDS);
    linear(y, x, MANY, &m, THREADS, UNROUNDED);
    print("many-rows", format, y, MANY * WORDS);
    linear(y, x, MANY, &m, THREADS, ROUNDED);
    print("rounded", format, y, MANY * WORDS);
}

#define AT_SCRATCH(place, ...) {SCRATCH, {__VA_ARGS__}, .offset = place}

// Each kind of operation that takes a whole pass, and a few of the others between them.
static void run_model(int format) {
    enum { X = 16, Q = X + WIDTH, K = Q + WIDTH, V = K + 2 * HEAD, Y = V + 2 * HEAD, CHOICE = Y + 2 * WIDTH, SIZE = CHOICE + 16 };
    Matrix words = random_matrix(WORDS, WIDTH, format), square[3], narrow[2];
    for (int i = 0; i < 3; i++) square[i] = random_matrix(WIDTH, WIDTH, format), narrow[i % 2] = random_matrix(2 * HEAD, WIDTH, format);
    const Attention attention = {0, 1, WIDTH / HEAD, 2, HEAD, HEAD, 0, 0.2f, 3, random_floats(4, 1), -1, -1};
    const Recurrence window = {2, 3, WIDTH, 4, random_floats(4 * WIDTH, 0.5f)};
    const Recurrence scan = {4, 5, 2 * 8 + 2 * 32 + 4, .heads = 2, .groups = 1, .key_size = 8, .value_size = 32, .is_delta_rule = 1};
    const Operation operations[] = {
        {EMBED, {1, 1, 1}, AT_SCRATCH(X, 0), AT_SCRATCH(TOKEN, 0), .details = &words},
        {MATMUL, {1, WIDTH, WIDTH}, AT_SCRATCH(Q, 0), AT_SCRATCH(X, 0), .details = square},
        {MATMUL, {1, 2 * HEAD, WIDTH}, AT_SCRATCH(K, 0), AT_SCRATCH(X, 0), .details = narrow},
        {MATMUL, {1, 2 * HEAD, WIDTH}, AT_SCRATCH(V, 0), AT_SCRATCH(X, 0), .details = narrow + 1},
        {STORE, {1, 2, HEAD}, .a = AT_SCRATCH(K, 0, HEAD, 1), .index = 0},
        {STORE, {1, 2, HEAD}, .a = AT_SCRATCH(V, 0, HEAD, 1), .index = 1},
        {ATTEND, {1, 1, 1}, AT_SCRATCH(Y, 0), AT_SCRATCH(Q, 0, HEAD, 1), .details = &attention},
        {ADD, {1, 1, WIDTH}, AT_SCRATCH(X, 0, 0, 1), AT_SCRATCH(X, 0, 0, 1), AT_SCRATCH(Y, 0, 0, 1)},
        {CONVOLVE, {1, 1, 1}, AT_SCRATCH(Q, 0), AT_SCRATCH(X, 0), .details = &window},
        {TANH, {1, 1, WIDTH}, AT_SCRATCH(Q, 0, 0, 1), AT_SCRATCH(Q, 0, 0, 1)},
        {SCAN, {1, 1, 1}, AT_SCRATCH(Y, 0), AT_SCRATCH(Q, 0), .details = &scan},
        {GELU, {1, 1, 64}, AT_SCRATCH(X, 0, 0, 1), AT_SCRATCH(Y, 0, 0, 1)},
        {ADD, {1, 1, 1}, AT_SCRATCH(CHOICE, 0), AT_SCRATCH(IS_TEXT, 0), {NUMBER, .number = 1}},
        {ROUTED_MATMUL, {3, 1, 1}, AT_SCRATCH(Y, 0), AT_SCRATCH(X, 0), AT_SCRATCH(CHOICE, 0), .details = square},
        {MATMUL, {1, WORDS, WIDTH}, {OUTPUT}, AT_SCRATCH(Y, 0), .details = &words},
    };
    const Program program = {operations, sizeof(operations) / sizeof(Operation), SIZE, WORDS};
    Buffer buffers[6];
    for (int i = 0; i < 6; i++) buffers[i] = (Buffer){zeros(2 * SLOTS * HEAD * sizeof(float)), 0, SLOTS * HEAD};

    i64 tokens[PROMPT];
    float logits[PROMPT * WORDS];
    for (i64 i = 0; i < PROMPT; i++) tokens[i] = i * 7 % WORDS;
    run_program(&program, &(Pass){&(Sequence){buffers, .nodes = PROMPT, .tokens = tokens}, 1, WORDS, NULL, logits}, THREADS, IN_ORDER);
    print("prompt", format, logits, PROMPT * WORDS);
    const Sequence tree = {buffers, .length = PROMPT, .nodes = NODES, .tokens = (i64[]){3, 44, 0, 17}, .parents = (i64[]){0, 0, 0, 2}};
    run_program(&program, &(Pass){&tree, 1, WORDS, NULL, logits}, THREADS, IN_ORDER);
    print("tree", format, logits, NODES * WORDS);
}

int main(void) {
    const int formats[] = {BFLOAT16, FLOAT16, FLOAT32, TWELVE, INT8, INT4};
    for (int i = 0; i < 6; i++) run_products(formats[i]), run_model(formats[i]);
    return 0;
}
