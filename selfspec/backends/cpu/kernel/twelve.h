// bfloat16 in 12 bits, exactly. A weight keeps its sign, its mantissa, and four bits of exponent, which count the 15
// binades up to its output's largest weight; 0 means zero. The rare weight below those is listed as a correction.
//
// The 12 bits stay where bfloat16 has them, so a mask gives the weight, times a power of two that the output's scale
// undoes. That leaves a gap of four bits in each word, and the gaps of three inputs' words hold a fourth's weight.
#define KEPT 0x87ff
#define BINADES 15
#define INPUT_SCALE 0x1p64f  // the masked weights are tiny, and their products must not become subnormal
#define LARGEST_EXPONENT 190 // of a weight whose scale still fits

typedef struct {
    halves words[3];
} Quad;  // four inputs of a panel

// The other bits of the three words are mixed in, which saves masking them. The gaps are chosen to cancel them.
INLINE halves fourth(halves a, halves b, halves c) { return (halves)((signed_halves)(a << 1) >> 4) ^ b >> 7 ^ c >> 11; }

INLINE halves weights_of(const Quad *quad, int input) {
    return input < 3 ? quad->words[input] : fourth(quad->words[0], quad->words[1], quad->words[2]);
}

// The even outputs' weights, in the top halves of the lanes. Under AVX2 a shift would take a turn from the products,
// and a load that starts a weight early does not. Wider loads would all straddle two cache lines.
INLINE words raised_weights_of(const Quad *quad, int input) {
    words raised = (words)weights_of(quad, input) << 16;
    if (LANES == 8 && (input == 1 || input == 2)) memcpy(&raised, (const char *)quad + input * sizeof(halves) - 2, sizeof(raised));
    return raised;
}

INLINE Quad to_quad(halves a, halves b, halves c, halves d) {
    d ^= fourth(a, b, c);
    return (Quad){{a | (d >> 1 & 0x4000) | (d << 3 & 0x3800), b | (d << 7 & 0x7800), c | (d << 11 & 0x7800)}};
}

// Writes one row of the input to every `step`-th place of `out`, four numbers at a time.
INLINE void scale_row(float4 *out, i64 step, const float *x, i64 inputs) {
    for (i64 k = 0; k < inputs; k += 4, out += step) *out = *(const float4 *)(x + k) * INPUT_SCALE;
}

INLINE void multiply_quads(Tile *tile, const float *x, int first, int panels, int rows) {
    floats sums[2][TILE_ROWS][2];
    UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = (floats){0};
    const Quad *quad[2] = {(const Quad *)tile->panel[first], (const Quad *)tile->panel[1]};
    const char *ahead[2] = {tile->ahead[first], tile->ahead[1]};
    const i64 pace = 4 * tile->pace;
    for (const float *end = x + rows * tile->inputs; x < end; x += 4 * rows)
        UNROLLED for (int p = 0; p < panels; p++) {
            prefetch(ahead[p], sizeof(Quad));
            UNROLLED for (int k = 0; k < 4; k++) {
                READ_AGAIN(quad[p]), READ_AGAIN(x);
                const floats even = (floats)(raised_weights_of(quad[p], k) & (uint32_t)KEPT << 16);
                const floats odd = (floats)((words)weights_of(quad[p], k) & (uint32_t)KEPT << 16);
                UNROLLED for (int r = 0; r < rows; r++) {
                    const floats input = splat(x[4 * r + k]);
                    ADD_PRODUCT(sums[p][r][0], even, input);
                    ADD_PRODUCT(sums[p][r][1], odd, input);
                }
            }
            quad[p]++, ahead[p] += pace;
        }
    UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int h = 0; h < 2; h++) AT(tile->out[first + p][r] + h * LANES) = sums[p][r][h];
}

INLINE void multiply_twelve_rows(Tile *tile, const float *x, int rows) {
    if (rows > TILE_ROWS) return;
    if (rows <= TILE_ROWS / 2 && tile->panels == 2) multiply_quads(tile, x, 0, 2, rows);
    else
        for (int p = 0; p < tile->panels; p++) multiply_quads(tile, x, p, 1, rows);
}

// `x` holds the tile's rows, scaled: [input / 4][row][4].
APART void multiply_twelve(Tile *tile, const float *x, int rows) {
#define CALL(n) multiply_twelve_rows(tile, x, n)
    FOR_CONSTANT(rows)
#undef CALL
}

// For one row of a scaled tile, which unlike the input is in this core's cache. It takes whole vectors, since a load
// of one stalls on a recent store to a part of it.
INLINE void correct(float *out, const Matrix *m, i64 panel, const float4 *x, i64 step) {
    integers lanes;
    for (int i = 0; i < LANES; i++) lanes[i] = i;
    for (const Correction *c = m->corrections + m->starts[panel]; c < m->corrections + m->starts[panel + 1]; c++) {
        const floats input = splat(x[c->input / 4 * step][c->input % 4] / INPUT_SCALE);
        for (int i = 0; i < PANEL; i += LANES)
            AT(out + i) = choose(lanes + i == c->lane, AT(out + i) + bfloat16_value(c->weight) * input, AT(out + i));
    }
}

// A panel as the very bfloat16 that `multiply_quads` multiplies by, so that `multiply_floats` gives the same sums.
static void mask_twelve(halves *out, const Matrix *m, i64 panel) {
    const Quad *quads = (const Quad *)panel_at(m, panel);
    for (i64 k = 0; k < m->inputs; k += 4)
        UNROLLED for (int j = 0; j < 4; j++) out[k + j] = weights_of(quads + k / 4, j) & KEPT;
}

// A panel as plain bfloat16, in the layout of `format`. Rounded products start from that.
static void unpack_twelve(halves *out, const Matrix *m, i64 panel, int format) {
    halves offsets;
    for (int i = 0; i < PANEL; i++) offsets[i] = (bits_of(m->scales[panel * PANEL + i]) - bits_of(1 / INPUT_SCALE)) >> 16;
    const Quad *quads = (const Quad *)panel_at(m, panel);
    for (i64 k = 0; k < m->inputs; k += 4) {
        halves w[4];
        UNROLLED for (int j = 0; j < 4; j++) {
            w[j] = weights_of(quads + k / 4, j) & KEPT;
            w[j] += offsets & (halves)(w[j] << 1 != 0);
        }
        if (format == PAIRED) zip(w, w + 1), zip(w + 2, w + 3);
        UNROLLED for (int j = 0; j < 4; j++) out[k + j] = w[j];
    }
    for (const Correction *c = m->corrections + m->starts[panel]; c < m->corrections + m->starts[panel + 1]; c++) {
        const i64 k = c->input, at = format == PAIRED ? (k - k % 2) * PANEL + 2 * c->lane + k % 2 : k * PANEL + c->lane;
        memcpy((uint16_t *)out + at, &c->weight, 2);
    }
}

// Packs a panel of plain bfloat16. Returns the number of its corrections, or -1 if it needs more than `room` or
// holds a weight that is too large or no number.
static i64 pack_twelve_panel(Quad *out, float *scales, Correction *corrections, i64 room, const halves *w, i64 inputs) {
    signed_halves top = (signed_halves){0} + (BINADES << 7);
    for (i64 k = 0; k < inputs; k++) {
        const signed_halves exponent = (signed_halves)(w[k] & 0x7f80), is_larger = exponent > top;
        top = (exponent & is_larger) | (top & ~is_larger);
    }
    const signed_halves offsets = top - (BINADES << 7);
    for (int i = 0; i < PANEL; i++) {
        if (top[i] > LARGEST_EXPONENT << 7) return -1;
        scales[i] = bfloat16_value(offsets[i] + (bits_of(1 / INPUT_SCALE) >> 16));
    }
    i64 count = 0;
    for (i64 k = 0; k < inputs; k += 4) {
        halves kept[4], lost[4];
        UNROLLED for (int j = 0; j < 4; j++) {
            const halves fits = (halves)((signed_halves)(w[k + j] & 0x7f80) > offsets);
            kept[j] = (w[k + j] - (halves)offsets) & fits, lost[j] = w[k + j] & 0x7fff & ~fits;
            kept[j] |= w[k + j] & 0x8000;
        }
        out[k / 4] = to_quad(kept[0], kept[1], kept[2], kept[3]);
        if (!any((words)(lost[0] | lost[1] | lost[2] | lost[3]))) continue;
        for (int j = 0; j < 4; j++)
            for (int i = 0; i < PANEL; i++) {
                if (!lost[j][i]) continue;
                if (count == room) return -1;
                corrections[count++] = (Correction){k + j, i, w[k + j][i]};
            }
    }
    return count;
}
