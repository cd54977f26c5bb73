// Runs a stack of decoder layers in one call.
#include "vectors.h"
#include "threads.h"
#include "dots.h"
#include "matmul.h"
#include "twelve.h"
#include "groups.h"
#include "rounded.h"
#include "amx.h"
#include "lora.h"
#include "products.h"
#include "quantize.h"
#include "convert.h"
#include "attention.h"
#include "prompt_attention.h"

// One layer of a pass, and the activations that its steps hand on.
typedef struct {
    const Layer *layer;
    const PassLayout *layout;
    float *keys, *values;  // the layer's cache
    const float *norm;
    float *hidden, *normed, *q, *k, *v, *mixed, *scores, *gated, *gate, *up;
    i64 q_stride, k_stride, gate_stride;  // between rows; a fused product leaves its parts side by side
    Visible *visibles;
    i64 *ancestors;
    i64 keys_only, is_prompt;
    i64 run;  // queries in a piece of attention
} Stage;

i64 panel_width(void) { return PANEL; }

static i64 assign(Team *team, float *y, const float *x, i64 rows, const Matrix *m, int precision) {
    return multiply(team, x, rows, precision, &(Product){y, m, ASSIGN}, 1);
}

i64 linear(float *y, const float *x, i64 rows, const Matrix *m, i64 threads, i64 precision) {
    return WITH_TEAM(threads, assign(team, y, x, rows, m, precision));
}

void normalize(float *y, const float *x, const float *weight, i64 rows, i64 size, float epsilon, float offset) {
    for (; rows--; y += size, x += size) {
        rms_norm(y, x, offset ? NULL : weight, size, epsilon);
        for (i64 i = 0; offset && i < size; i += 8) AT8(y + i) *= AT8(weight + i) + offset;
    }
}

INLINE void norm_as(const Layer *layer, float *y, const float *x, const float *weight, i64 rows, i64 size) {
    normalize(y, x, weight, rows, size, layer->epsilon, layer->norm_offset);
}

static void normalize_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const i64 width = s->layer->query.inputs;
    norm_as(s->layer, s->normed + r * width, s->hidden + r * width, s->norm, 1, width);
}

static void rotate(float *out, float *head, const float *norm, const float *rotation, const Layer *layer, float scale) {
    const i64 half = layer->rotated / 2;
    if (norm) norm_as(layer, head, head, norm, 1, layer->head_size);
    for (i64 i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
        out[i] = (a * cos - b * sin) * scale, out[half + i] = (b * cos + a * sin) * scale;
    }
    for (i64 i = 2 * half; i < layer->head_size; i++) out[i] = head[i] * scale;
}

// Rotates a token's queries in place, writes its keys and values to the cache, and works out what it sees.
static void place_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const Layer *layer = s->layer;
    const PassLayout *layout = s->layout;
    const i64 size = layer->head_size, row = r / layout->tokens;
    const float *rotation = layout->rotations + layout->positions[r] * layer->rotation_stride + layer->rotation_start;
    for (i64 i = 0; !s->keys_only && i < layer->output.inputs; i += size) {
        float *head = s->q + r * s->q_stride + i;
        rotate(head, head, layer->query_norm, rotation, layer, layer->scaling);
    }
    for (i64 h = 0; h < layer->key_heads; h++) {
        const i64 from = r * s->k_stride + h * size;
        const i64 to = row * layout->row_stride + h * layout->head_stride + layout->slots[r] * size;
        rotate(s->keys + to, s->k + from, layer->key_norm, rotation, layer, 1);
        memcpy(s->values + to, s->v + from, size * sizeof(float));
    }
    i64 *own = s->ancestors + r * layout->nodes, depth = 0;
    for (i64 node = 0; node < layout->nodes; node++)
        if (layout->branch[r * layout->nodes + node]) own[depth++] = layout->prefix[r] + node;
    const i64 end = layout->prefix[r] + depth;
    const i64 start = MAX(layout->first ? layout->first[row] : 0, layer->window ? end - layer->window : 0);
    s->visibles[r] = (Visible){MIN(start, end - 1), layout->prefix[r], end, own};
}

// How many of a row's queries read each head of keys.
INLINE i64 count_sharing(const Stage *s) {
    return s->layout->tokens * s->layer->output.inputs / s->layer->head_size / s->layer->key_heads;
}

static void attend_run(const void *job, i64 piece, int thread) {
    const Stage *s = job;
    const PassLayout *layout = s->layout;
    const i64 size = s->layer->head_size, width = s->layer->output.inputs, heads = s->layer->key_heads;
    const i64 group = width / size / heads, sharing = count_sharing(s), runs = CEILING(sharing, s->run);
    const i64 row = piece / runs / heads, head = piece / runs % heads, first = piece % runs * s->run;
    const int count = MIN(s->run, sharing - first);
    Query queries[MAX(QUERY_TILE, PANEL)];
    for (int n = 0; n < count; n++) {
        const i64 r = row * layout->tokens + (first + n) / group, at = (head * group + (first + n) % group) * size;
        float *scores = s->is_prompt ? NULL : s->scores + (thread * QUERY_TILE + n) * (layout->extent + 16);
        queries[n] = (Query){s->q + r * s->q_stride + at, s->mixed + r * width + at, scores, s->visibles + r};
    }
    const i64 at = row * layout->row_stride + head * layout->head_stride;
    (s->is_prompt ? attend_prompt : attend)(queries, count, s->keys + at, s->values + at, size);
}

// Longer runs read the keys fewer times, but each thread needs a few for all to end together.
static void attention(Team *team, Stage *s) {
    const i64 sharing = count_sharing(s), heads = s->layout->batch * s->layer->key_heads;
    const i64 wanted = heads % team->threads ? CEILING(4 * team->threads, heads) : 1;
    s->run = s->is_prompt ? PANEL : CEILING(sharing, MAX(wanted, CEILING(sharing, QUERY_TILE)));
    share(team, attend_run, s, heads * CEILING(sharing, s->run));
}

// Both activations are x * sigmoid(y): SiLU with y = x, and GELU, in its tanh form, with a cubic.
INLINE floats activate(floats x, i64 has_gelu) {
    if (has_gelu) return x / (1 + exp_each(x * (-1.59576912f - 0.0713548163f * x * x)));
    return x / (1 + exp_each(-x));
}

static void gate_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const i64 size = s->layer->down.inputs;
    const float *gate = s->gate + r * s->gate_stride, *up = s->up + r * s->gate_stride;
    float *gated = s->gated + r * size;
    i64 i = 0;
    for (; i + LANES <= size; i += LANES) AT(gated + i) = activate(AT(gate + i), s->layer->has_gelu) * AT(up + i);
    for (; i < size; i++) gated[i] = activate(splat(gate[i]), s->layer->has_gelu)[0] * up[i];
}

// Whether the products can gate as they write, which saves a step.
INLINE int gates_in_products(const Layer *layer) { return layer->up.panels && !layer->has_gelu; }

static i64 run_gating(Team *team, Stage *s, i64 rows, int precision) {
    const Layer *layer = s->layer;
    if (gates_in_products(layer))
        return multiply(team, s->normed, rows, precision, (Product[]){{s->gated, &layer->gate}, {s->gated, &layer->up, GATE}}, 2);
    const Product products[] = {{s->gate, &layer->gate}, {s->up, &layer->up}};
    if (multiply(team, s->normed, rows, precision, products, layer->up.panels ? 2 : 1)) return NO_MEMORY;
    return share_rows(team, gate_row, s, rows), DONE;
}

static void add_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const i64 width = s->layer->query.inputs;
    float *branch = s->normed + r * width;
    if (s->norm) norm_as(s->layer, branch, branch, s->norm, 1, width);
    for (i64 i = 0; i < width; i += 8) AT8(s->hidden + r * width + i) += AT8(branch + i) * s->layer->branch_scale;
}

// Adds a branch's last product to the residual stream, through `norm` if there is one.
static i64 add_branch(Team *team, Stage *s, const float *x, i64 rows, const Matrix *m, const float *norm, int precision) {
    if (!norm && s->layer->branch_scale == 1) return multiply(team, x, rows, precision, &(Product){s->hidden, m, ADD}, 1);
    if (assign(team, s->normed, x, rows, m, precision)) return NO_MEMORY;
    s->norm = norm;
    return share_rows(team, add_row, s, rows), DONE;
}

static i64 run_layer(Team *team, Stage *s, int precision) {
    const Layer *layer = s->layer;
    const i64 rows = s->layout->batch * s->layout->tokens, is_fused = !layer->key.panels;
    const Product projections[] = {{s->k, &layer->key}, {s->v, &layer->value}, {s->q, &layer->query}};
    s->norm = layer->attention_norm;
    share_rows(team, normalize_row, s, rows);
    if (multiply(team, s->normed, rows, precision, projections + 2 * is_fused, is_fused ? 1 : 3 - s->keys_only)) return NO_MEMORY;
    share_rows(team, place_row, s, rows);
    if (s->keys_only) return DONE;
    attention(team, s);
    if (add_branch(team, s, s->mixed, rows, &layer->output, layer->attention_output_norm, precision)) return NO_MEMORY;
    s->norm = layer->mlp_norm;
    share_rows(team, normalize_row, s, rows);
    if (run_gating(team, s, rows, precision)) return NO_MEMORY;
    return add_branch(team, s, s->gated, rows, &layer->down, layer->mlp_output_norm, precision);
}

// Shares one allocation among the activations. Every layer of a stack has the sizes of the first.
static i64 lay_out(Stage *s, const Layer *layer, i64 rows, i64 scores) {
    const i64 width = layer->query.inputs, q = layer->output.inputs, k = layer->key_heads * layer->head_size;
    const i64 inner = layer->down.inputs, ungated = gates_in_products(layer) ? 0 : 2 * inner;
    const i64 qkv_rows = layer->key.panels ? rows : 1, gate_rows = layer->up.panels ? rows : 1;
    s->normed = allocate(sizeof(float) * (rows * (width + 2 * (q + k) + inner + ungated) + scores));
    s->visibles = malloc(rows * (sizeof(Visible) + s->layout->nodes * sizeof(i64)));
    if (!s->normed || !s->visibles) return free(s->normed), free(s->visibles), NO_MEMORY;
    s->mixed = s->normed + rows * width, s->q = s->mixed + rows * q, s->k = s->q + qkv_rows * q, s->v = s->k + qkv_rows * k;
    s->q_stride = layer->query.outputs, s->k_stride = layer->key.panels ? k : s->q_stride;
    s->gated = s->q + rows * (q + 2 * k), s->gate = s->gated + rows * inner, s->gate_stride = layer->gate.outputs;
    s->up = ungated ? s->gate + gate_rows * inner : NULL;
    s->scores = s->gate + rows * ungated, s->ancestors = (i64 *)(s->visibles + rows);
    return DONE;
}

static i64 run_stack(Team *team, const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only,
                     int precision) {
    if (!count) return DONE;
    Stage s = {.layout = layout, .hidden = hidden, .keys_only = keys_only};
    if (lay_out(&s, layers, layout->batch * layout->tokens, team->seats * QUERY_TILE * (layout->extent + 16))) return NO_MEMORY;
    // Rounded inputs would blow up a change in the last bit, so a quantised model reads prompts in order too.
    s.is_prompt = !layout->nodes && layout->tokens >= PROMPT_TOKENS && (!is_grouped(&layers->query) || precision == ROUNDED);
    if (!s.is_prompt && precision == ANY_ORDER) precision = IN_ORDER;

    i64 outcome = DONE;
    for (i64 index = 0; index < count && outcome == DONE; index++) {
        s.layer = layers + index;
        s.keys = layout->keys + index * layout->layer_stride, s.values = layout->values + index * layout->layer_stride;
        outcome = run_layer(team, &s, precision);
    }
    return free(s.normed), free(s.visibles), outcome;
}

// Updates `hidden` in place. With `keys_only`, one layer fills its cache and stops.
i64 run_layers(const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only, i64 threads,
               i64 precision) {
    return WITH_TEAM(threads, run_stack(team, layers, count, hidden, layout, keys_only, precision));
}

#include "rounds.h"
