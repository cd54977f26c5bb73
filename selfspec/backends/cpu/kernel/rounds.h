// What a round does besides its passes.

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
