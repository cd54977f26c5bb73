// The steps of a round, each in one call. They do what modules.py and heads.py in backends/ do with tensors.
// The nodes from `start` on. Those below zero are the committed tokens before the root.
typedef struct {
    PassLayout layout;
    i64 rows, width;
    i64 *parent_slots;  // also the start of all of the pass's memory
    float *hidden;      // [rows][width], then room for the head's three inputs
} Pass;

static Pass open_pass(const Model *model, const Tree *tree, i64 start, i64 first_layer) {
    const i64 nodes = tree->cache.nodes, count = nodes - start, rows = tree->cache.batch * count;
    Pass pass = {tree->cache, rows, model->lm_head.inputs};
    if (!(pass.parent_slots = calloc(rows, 4 * sizeof(i64) + 4 * pass.width * sizeof(float) + nodes))) return pass;
    i64 *positions = pass.parent_slots + rows, *slots = positions + rows, *prefix = slots + rows;
    pass.hidden = (float *)(prefix + rows);
    uint8_t *branch = (uint8_t *)(pass.hidden + 4 * rows * pass.width);
    for (i64 r = 0; r < rows; r++) {
        const i64 node = start + r % count, length = tree->lengths[r / count];
        const i64 *parents = tree->parents + r / count * nodes;
        slots[r] = MAX(length + node, 0);
        positions[r] = prefix[r] = MIN(slots[r], length);
        pass.parent_slots[r] = node > 0 ? length + parents[node] : slots[r] - 1;
        branch[r * nodes] = 1;
        for (i64 above = node; above > 0; above = parents[above]) branch[r * nodes + above] = 1, positions[r]++;
    }
    PassLayout *layout = &pass.layout;
    layout->tokens = count, layout->positions = positions, layout->slots = slots;
    layout->prefix = prefix, layout->branch = branch;
    layout->keys += first_layer * layout->layer_stride, layout->values += first_layer * layout->layer_stride;
    if (first_layer < model->depth) layout->first = NULL;  // only the head's history can have a gap
    return pass;
}

static i64 close_pass(Pass *pass, i64 outcome) { return free(pass->parent_slots), outcome; }

INLINE float *state_at(float *states, const Tree *tree, const Pass *pass, i64 r, i64 slot) {
    return states + (r / pass->layout.tokens * tree->slots + slot) * pass->width;
}

static void keep_state(float *states, const Tree *tree, const Pass *pass, i64 r) {
    float *kept = state_at(states, tree, pass, r, pass->layout.slots[r]);
    memcpy(kept, pass->hidden + r * pass->width, pass->width * sizeof(float));
}

static void recall_state(float *states, const Tree *tree, const Pass *pass, i64 r) {
    const float *kept = state_at(states, tree, pass, r, pass->layout.slots[r]);
    memcpy(pass->hidden + r * pass->width, kept, pass->width * sizeof(float));
}

// Takes the nodes from `start` on from their tokens to their exit states.
static i64 run_trunk(Team *team, const Model *model, const Tree *tree, i64 start) {
    if (start == tree->cache.nodes) return DONE;
    Pass pass = open_pass(model, tree, start, 0);
    if (!pass.hidden) return NO_MEMORY;
    for (i64 r = 0; r < pass.rows; r++) {
        const i64 *token = tree->tokens + r / pass.layout.tokens * tree->cache.nodes + start + r % pass.layout.tokens;
        const i64 outcome = read_outputs(pass.hidden + r * pass.width, &model->embedding, token, 1, 1);
        if (outcome != DONE) return close_pass(&pass, outcome);
    }
    for (i64 i = 0; i < pass.rows * pass.width; i++) pass.hidden[i] *= model->embedding_scale;
    if (run_stack(team, model->layers, tree->exit, pass.hidden, &pass.layout, 0, IN_ORDER)) return close_pass(&pass, NO_MEMORY);
    for (i64 r = 0; r < pass.rows; r++) keep_state(tree->exits, tree, &pass, r);
    return close_pass(&pass, DONE);
}

// Takes the nodes from `start` on through the trunk, and writes the head's logits after them.
// Below zero, it only redoes their cache entries.
static i64 head_step(Team *team, const Model *model, const Tree *tree, i64 start, float *logits, const Head *head) {
    const i64 outcome = run_trunk(team, model, tree, MAX(start, 0));
    if (outcome != DONE) return outcome;
    Pass pass = open_pass(model, tree, start, model->depth);
    if (!pass.hidden) return NO_MEMORY;
    const i64 width = pass.width, size = head->vocabulary.outputs;
    float *scratch = pass.hidden + pass.rows * width;
    for (i64 r = 0; r < pass.rows; r++) {
        float *inputs = scratch + 3 * r * width;
        const i64 parent = pass.parent_slots[r];
        rms_norm(inputs, state_at(tree->exits, tree, &pass, r, pass.layout.slots[r]), NULL, width, 1e-6f);
        if (parent < 0) continue;
        if (!head->prefix_only) rms_norm(inputs + width, state_at(tree->finals, tree, &pass, r, parent), NULL, width, 1e-6f);
        rms_norm(inputs + 2 * width, state_at(tree->exits, tree, &pass, r, parent), NULL, width, 1e-6f);
    }
    if (assign(team, pass.hidden, scratch, pass.rows, &head->fuse, IN_ORDER)) return close_pass(&pass, NO_MEMORY);
    if (run_stack(team, head->twin, 1, pass.hidden, &pass.layout, 0, IN_ORDER)) return close_pass(&pass, NO_MEMORY);
    i64 asked = 0;
    for (i64 r = 0; r < pass.rows; r++) {
        if (start + r % pass.layout.tokens < 0) continue;
        keep_state(tree->finals, tree, &pass, r);
        norm_as(model->layers, scratch + asked++ * width, pass.hidden + r * width, model->norm, 1, width);
    }
    if (assign(team, logits, scratch, asked, &head->vocabulary, IN_ORDER)) return close_pass(&pass, NO_MEMORY);
    for (i64 r = 0; r < asked; r++)
        for (i64 i = 0; i < size; i++) logits[r * size + i] += head->bias[i];
    return close_pass(&pass, DONE);
}

// Takes the nodes from `start` on through the trunk, and then every node from its exit state to the model's logits.
static i64 rest_step(Team *team, const Model *model, const Tree *tree, i64 start, float *logits) {
    const i64 outcome = run_trunk(team, model, tree, start);
    if (outcome != DONE) return outcome;
    Pass pass = open_pass(model, tree, 0, tree->exit);
    if (!pass.hidden) return NO_MEMORY;
    for (i64 r = 0; r < pass.rows; r++) recall_state(tree->exits, tree, &pass, r);
    if (run_stack(team, model->layers + tree->exit, model->depth - tree->exit, pass.hidden, &pass.layout, 0, IN_ORDER))
        return close_pass(&pass, NO_MEMORY);
    for (i64 r = 0; r < pass.rows; r++) keep_state(tree->finals, tree, &pass, r);
    norm_as(model->layers, pass.hidden, pass.hidden, model->norm, pass.rows, pass.width);
    return close_pass(&pass, assign(team, logits, pass.hidden, pass.rows, &model->lm_head, IN_ORDER));
}

i64 run_head(const Model *model, const Tree *tree, i64 start, i64 threads, float *logits, const Head *head) {
    return WITH_TEAM(threads, head_step(team, model, tree, start, logits, head));
}

i64 run_rest(const Model *model, const Tree *tree, i64 start, i64 threads, float *logits) {
    return WITH_TEAM(threads, rest_step(team, model, tree, start, logits));
}

// Moves each row's accepted nodes, [batch][count], to follow its root.
void keep(float *cache, i64 layers, i64 batch, i64 heads, i64 slots, i64 size, const i64 *lengths, const i64 *path,
          i64 count) {
    for (i64 i = 0; i < layers * batch * heads; i++) {
        const i64 row = i / heads % batch;
        float *root = cache + (i * slots + lengths[row]) * size;
        for (i64 step = 0; step < count; step++)
            if (path[row * count + step] > step + 1)
                memcpy(root + (step + 1) * size, root + path[row * count + step] * size, size * sizeof(float));
    }
}

// The `count` largest entries of each row's softmax, largest first, and the tokens that they stand for.
void likeliest(float *probs, i64 *picked, const float *logits, const i64 *tokens, i64 rows, i64 size, i64 count,
               float sharpness) {
    for (; rows--; probs += count, picked += count, logits += size) {
        for (i64 i = 0; i < size; i++) {
            if (i >= count && !(logits[i] > probs[count - 1])) continue;
            i64 rank = MIN(i, count - 1);
            for (; rank && logits[i] > probs[rank - 1]; rank--)
                probs[rank] = probs[rank - 1], picked[rank] = picked[rank - 1];
            probs[rank] = logits[i], picked[rank] = tokens[i];
        }
        const float top = probs[0];
        floats sums = {0};
        for (i64 i = 0; i + LANES <= size; i += LANES) sums += exp_each((AT(logits + i) - top) * sharpness);
        float total = sum(sums);
        for (i64 i = size - size % LANES; i < size; i++) total += expf((logits[i] - top) * sharpness);
        for (i64 rank = 0; rank < count; rank++) probs[rank] = expf((probs[rank] - top) * sharpness) / total;
    }
}
