// Runs a stack of Llama-shaped layers in one call.
#include "vectors.h"
#include "matmul.h"
#include "rounded.h"
#include "amx.h"
#include "products.h"
#include "attention.h"
#include "prompt_attention.h"

i64 panel_width(void) { return PANEL; }

// Returns 0 if memory ran out.
i64 linear(float *y, const float *x, i64 rows, const Matrix *m, i64 threads, i64 may_round) {
    int done = 1;
#pragma omp parallel num_threads(threads) reduction(& : done)
    done = multiply(y, x, rows, m, NULL, ASSIGN, may_round);
    return done;
}

void normalize(float *y, const float *x, const float *weight, i64 rows, i64 size, float epsilon) {
    for (i64 r = 0; r < rows; r++) rms_norm(y + r * size, x + r * size, weight, size, epsilon);
}

static void normalize_together(float *y, const float *x, const float *weight, i64 rows, i64 size, float epsilon) {
#pragma omp for schedule(static)
    for (i64 r = 0; r < rows; r++) rms_norm(y + r * size, x + r * size, weight, size, epsilon);
}

static void rotate(float *out, float *head, const float *norm, const float *rotation, const Layer *layer, float scale) {
    const i64 half = layer->head_size / 2;
    if (norm) rms_norm(head, head, norm, layer->head_size, layer->epsilon);
    for (i64 i = 0; i < half; i++) {
        float a = head[i], b = head[half + i], cos = rotation[i], sin = rotation[half + i];
        out[i] = (a * cos - b * sin) * scale, out[half + i] = (b * cos + a * sin) * scale;
    }
}

// Rotates the queries in place, writes keys and values to the cache, and works out what each token sees.
static void place(const Layer *layer, const PassLayout *layout, i64 index, float *q, float *k, const float *v, Visible *visibles,
                  i64 *ancestors) {
    const i64 size = layer->head_size;
#pragma omp for schedule(static)
    for (i64 r = 0; r < layout->batch * layout->tokens; r++) {
        const i64 row = r / layout->tokens;
        const float *rotation = layout->rotations + layout->positions[r] * size;
        for (i64 i = 0; q && i < layer->query.outputs; i += size) {
            float *head = q + r * layer->query.outputs + i;
            rotate(head, head, layer->query_norm, rotation, layer, layer->scaling);
        }
        for (i64 h = 0; h < layer->key.outputs / size; h++) {
            const i64 from = r * layer->key.outputs + h * size;
            const i64 to = index * layout->layer_stride + row * layout->row_stride + h * layout->head_stride + layout->slots[r] * size;
            rotate(layout->keys + to, k + from, layer->key_norm, rotation, layer, 1);
            memcpy(layout->values + to, v + from, size * sizeof(float));
        }
        i64 *own = ancestors + r * layout->nodes, depth = 0;
        for (i64 node = 0; node < layout->nodes; node++)
            if (layout->branch[r * layout->nodes + node]) own[depth++] = layout->prefix[r] + node;
        const i64 end = layout->prefix[r] + depth;
        const i64 start = MAX(layout->first ? layout->first[row] : 0, layer->window ? end - layer->window : 0);
        visibles[r] = (Visible){MIN(start, end - 1), layout->prefix[r], end, own};
    }
}

// Attends with `count` queries from number `next` on. They are numbered so that neighbours share keys.
static void attend_run(const Layer *layer, const PassLayout *layout, i64 index, const Query *all, i64 next, int count, int is_prompt) {
    const i64 size = layer->head_size, heads = layer->key.outputs / size, group = layer->query.outputs / size / heads;
    const i64 sharing = layout->tokens * group, row = next / sharing / heads, head = next / sharing % heads;
    Query queries[MAX(QUERY_TILE, PANEL)];
    for (int n = 0; n < count; n++, next++) {
        const i64 r = row * layout->tokens + next % sharing / group;
        const i64 at = r * layer->query.outputs + (head * group + next % group) * size;
        float *scores = is_prompt ? NULL : all->scores + (omp_get_thread_num() * QUERY_TILE + n) * (layout->extent + LANES);
        queries[n] = (Query){all->query + at, all->out + at, scores, all->visible + r};
    }
    const i64 at = index * layout->layer_stride + row * layout->row_stride + head * layout->head_stride;
    (is_prompt ? attend_prompt : attend)(queries, count, layout->keys + at, layout->values + at, size);
}

// `all` points to the start of each array.
static void attention(const Layer *layer, const PassLayout *layout, i64 index, const Query *all) {
    const i64 sharing = layout->tokens * layer->query.outputs / layer->key.outputs;
    const i64 heads = layout->batch * layer->key.outputs / layer->head_size;
    if (!layout->nodes && layout->tokens >= PROMPT_TOKENS) {
        const i64 runs = CEILING(sharing, PANEL);
#pragma omp for schedule(dynamic)  // later tokens see more
        for (i64 run = 0; run < heads * runs; run++) {
            const i64 first = run % runs * PANEL;
            attend_run(layer, layout, index, all, run / runs * sharing + first, MIN(PANEL, sharing - first), 1);
        }
        return;
    }
    const i64 thread = omp_get_thread_num(), threads = omp_get_num_threads(), stop = heads * sharing * (thread + 1) / threads;
    for (i64 next = heads * sharing * thread / threads, count; next < stop; next += count) {
        count = MIN(MIN(QUERY_TILE, stop - next), sharing - next % sharing);
        attend_run(layer, layout, index, all, next, count, 0);
    }
#pragma omp barrier
}

// Updates `hidden` in place. With `keys_only`, one layer fills its cache and stops. Returns 0 if memory ran out.
i64 run_layers(const Layer *layers, i64 count, float *hidden, const PassLayout *layout, i64 keys_only, i64 threads,
               i64 may_round) {
    const i64 rows = layout->batch * layout->tokens, width = layers->query.inputs;
    const i64 q_size = rows * layers->query.outputs, k_size = rows * layers->key.outputs;
    const i64 scores_size = threads * QUERY_TILE * (layout->extent + LANES);
    float *normed = malloc(sizeof(float) * (rows * (width + layers->gate.outputs) + 2 * (q_size + k_size) + scores_size));
    Visible *visibles = malloc(rows * (sizeof(Visible) + layout->nodes * sizeof(i64)));
    if (!normed || !visibles) return free(normed), free(visibles), 0;
    float *q = normed + rows * width, *mixed = q + q_size, *k = mixed + q_size, *v = k + k_size;
    float *scores = v + k_size, *gated = scores + scores_size;

    int done = 1;
#pragma omp parallel num_threads(threads) reduction(& : done)
    for (i64 index = 0; index < count; index++) {
        const Layer *layer = layers + index;
        normalize_together(normed, hidden, layer->attention_norm, rows, width, layer->epsilon);
        if (!keys_only) done &= multiply(q, normed, rows, &layer->query, NULL, ASSIGN, may_round);
        done &= multiply(k, normed, rows, &layer->key, NULL, ASSIGN, may_round);
        done &= multiply(v, normed, rows, &layer->value, NULL, ASSIGN, may_round);
#pragma omp barrier
        place(layer, layout, index, keys_only ? NULL : q, k, v, visibles, (i64 *)(visibles + rows));
        if (keys_only) break;
        attention(layer, layout, index, &(Query){q, mixed, scores, visibles});
        done &= multiply(hidden, mixed, rows, &layer->output, NULL, ADD, may_round);
#pragma omp barrier
        normalize_together(normed, hidden, layer->mlp_norm, rows, width, layer->epsilon);
        done &= multiply(gated, normed, rows, &layer->gate, &layer->up, GATE, may_round);
#pragma omp barrier
        done &= multiply(hidden, gated, rows, &layer->down, NULL, ADD, may_round);
#pragma omp barrier
    }
    free(normed), free(visibles);
    return done;
}

#include "rounds.h"
