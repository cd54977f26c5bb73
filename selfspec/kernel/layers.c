// Runs a stack of Llama-shaped layers in one call.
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
    const float *hidden, *norm;
    float *normed, *q, *k, *v, *mixed, *scores;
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

void normalize(float *y, const float *x, const float *weight, i64 rows, i64 size, float epsilon) {
    for (i64 r = 0; r < rows; r++) rms_norm(y + r * size, x + r * size, weight, size, epsilon);
}

static void normalize_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const i64 width = s->layer->query.inputs;
    rms_norm(s->normed + r * width, s->hidden + r * width, s->norm, width, s->layer->epsilon);
}

static void rotate(float *out, float *head, const float *norm, const float *rotation, const Layer *layer, float scale) {
    const i64 half = layer->head_size / 2;
    if (norm) rms_norm(head, head, norm, layer->head_size, layer->epsilon);
    for (i64 i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
        out[i] = (a * cos - b * sin) * scale, out[half + i] = (b * cos + a * sin) * scale;
    }
}

// Rotates a token's queries in place, writes its keys and values to the cache, and works out what it sees.
static void place_row(const void *job, i64 r, int thread) {
    const Stage *s = job;
    const Layer *layer = s->layer;
    const PassLayout *layout = s->layout;
    const i64 size = layer->head_size, row = r / layout->tokens;
    const float *rotation = layout->rotations + layout->positions[r] * size;
    for (i64 i = 0; !s->keys_only && i < layer->query.outputs; i += size) {
        float *head = s->q + r * layer->query.outputs + i;
        rotate(head, head, layer->query_norm, rotation, layer, layer->scaling);
    }
    for (i64 h = 0; h < layer->key.outputs / size; h++) {
        const i64 from = r * layer->key.outputs + h * size;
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
INLINE i64 count_sharing(const Stage *s) { return s->layout->tokens * s->layer->query.outputs / s->layer->key.outputs; }

static void attend_run(const void *job, i64 piece, int thread) {
    const Stage *s = job;
    const PassLayout *layout = s->layout;
    const i64 size = s->layer->head_size, width = s->layer->query.outputs, heads = s->layer->key.outputs / size;
    const i64 group = width / size / heads, sharing = count_sharing(s), runs = CEILING(sharing, s->run);
    const i64 row = piece / runs / heads, head = piece / runs % heads, first = piece % runs * s->run;
    const int count = MIN(s->run, sharing - first);
    Query queries[MAX(QUERY_TILE, PANEL)];
    for (int n = 0; n < count; n++) {
        const i64 r = row * layout->tokens + (first + n) / group, at = r * width + (head * group + (first + n) % group) * size;
        float *scores = s->is_prompt ? NULL : s->scores + (thread * QUERY_TILE + n) * (layout->extent + 16);
        queries[n] = (Query){s->q + at, s->mixed + at, scores, s->visibles + r};
    }
    const i64 at = row * layout->row_stride + head * layout->head_stride;
    (s->is_prompt ? attend_prompt : attend)(queries, count, s->keys + at, s->values + at, size);
}

// Longer runs read the keys fewer times, but each thread needs a few for all to end together.
static void attention(Team *team, Stage *s) {
    const i64 sharing = count_sharing(s), heads = s->layout->batch * s->layer->key.outputs / s->layer->head_size;
    const i64 wanted = heads % team->threads ? CEILING(4 * team->threads, heads) : 1;
    s->run = s->is_prompt ? PANEL : CEILING(sharing, MAX(wanted, CEILING(sharing, QUERY_TILE)));
    share(team, attend_run, s, heads * CEILING(sharing, s->run));
}

static i64 run_layer(Team *team, Stage *s, float *hidden, float *gated, int precision) {
    const Layer *layer = s->layer;
    const i64 rows = s->layout->batch * s->layout->tokens;
    const Product projections[] = {{s->k, &layer->key}, {s->v, &layer->value}, {s->q, &layer->query}};
    const Product gating[] = {{gated, &layer->gate}, {gated, &layer->up, GATE}};
    s->norm = layer->attention_norm;
    share_rows(team, normalize_row, s, rows);
    if (multiply(team, s->normed, rows, precision, projections, s->keys_only ? 2 : 3)) return NO_MEMORY;
    share_rows(team, place_row, s, rows);
    if (s->keys_only) return DONE;
    attention(team, s);
    if (multiply(team, s->mixed, rows, precision, &(Product){hidden, &layer->output, ADD}, 1)) return NO_MEMORY;
    s->norm = layer->mlp_norm;
    share_rows(team, normalize_row, s, rows);
    if (multiply(team, s->normed, rows, precision, gating, 2)) return NO_MEMORY;
    return multiply(team, gated, rows, precision, &(Product){hidden, &layer->down, ADD}, 1);
}

static i64 run_stack(Team *team, const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only,
                     int precision) {
    if (!count) return DONE;
    const i64 rows = layout->batch * layout->tokens, width = layers->query.inputs;
    const i64 q_size = rows * layers->query.outputs, k_size = rows * layers->key.outputs;
    const i64 scores_size = team->seats * QUERY_TILE * (layout->extent + 16);
    Stage s = {.layout = layout, .hidden = hidden, .keys_only = keys_only};
    s.normed = allocate(sizeof(float) * (rows * (width + layers->gate.outputs) + 2 * (q_size + k_size) + scores_size));
    s.visibles = malloc(rows * (sizeof(Visible) + layout->nodes * sizeof(i64)));
    if (!s.normed || !s.visibles) return free(s.normed), free(s.visibles), NO_MEMORY;
    s.q = s.normed + rows * width, s.mixed = s.q + q_size, s.k = s.mixed + q_size, s.v = s.k + k_size;
    float *gated = s.v + k_size;
    s.scores = gated + rows * layers->gate.outputs, s.ancestors = (i64 *)(s.visibles + rows);
    // Rounded inputs would blow up a change in the last bit, so a quantised model reads prompts in order too.
    s.is_prompt = !layout->nodes && layout->tokens >= PROMPT_TOKENS && (!is_grouped(&layers->query) || precision == ROUNDED);
    if (!s.is_prompt && precision == ANY_ORDER) precision = IN_ORDER;

    i64 outcome = DONE;
    for (i64 index = 0; index < count && outcome == DONE; index++) {
        s.layer = layers + index;
        s.keys = layout->keys + index * layout->layer_stride, s.values = layout->values + index * layout->layer_stride;
        outcome = run_layer(team, &s, hidden, gated, precision);
    }
    return free(s.normed), free(s.visibles), outcome;
}

// Updates `hidden` in place. With `keys_only`, one layer fills its cache and stops.
i64 run_layers(const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only, i64 threads,
               i64 precision) {
    return WITH_TEAM(threads, run_stack(team, layers, count, hidden, layout, keys_only, precision));
}

#include "rounds.h"
