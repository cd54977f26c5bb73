// Weights into the kernel's formats, and out of them again. Each piece of work is one panel.
typedef struct {
    const Matrix *from, *to;
    const uint16_t *plain;  // bfloat16, [output][input]
    const Feedback *feedback;
    const i64 *ids;
    i64 count;
    float *dense;
    i64 *counts, room;
    char *scratch;
} Conversion;

INLINE i64 padded_inputs(const Matrix *m) { return CEILING(m->inputs, GROUP) * GROUP; }

// Room for a panel in float32, and for one in bfloat16.
INLINE i64 scratch_bytes(const Matrix *m) { return padded_inputs(m) * PANEL * 6; }

static i64 convert(Team *team, Conversion job, const Matrix *m, Work *work, i64 pieces) {
    if (!(job.scratch = allocate(team->seats * scratch_bytes(m)))) return NO_MEMORY;
    share(team, work, &job, pieces);
    return free(job.scratch), DONE;
}

// A panel's weights, [input][even and odd outputs], with zeros to fill the last group.
static Pair *read_panel(char *scratch, const Matrix *m, i64 index) {
    Pair *out = (Pair *)scratch;
    const char *panel = panel_at(m, index);
    int format = m->format;
    if (format == TWELVE) {
        panel = (char *)(out + padded_inputs(m)), format = BFLOAT16;
        unpack_twelve((halves *)panel, m, index, format);
    }
    if (format == INT4) dequantize_panel(out, panel, m->inputs, 4);
    if (format == INT8) dequantize_panel(out, panel, m->inputs, 8);
    for (i64 k = 0; !is_grouped(m) && k < m->inputs; k++) {
        if (format == BFLOAT16) {
            widen(out[k], panel + k * step_bytes(format), BFLOAT16);
        } else if (format == PAIRED) {
            const uint16_t *pairs = (const uint16_t *)(panel + (k - k % 2) * step_bytes(format));
            for (int i = 0; i < PANEL; i++) out[k][i % 2][i / 2] = bfloat16_value(pairs[2 * i + k % 2]);
        } else {
            Pair w;
            widen(w, panel + k * step_bytes(format), format);
            for (int i = 0; i < PANEL; i++) out[k][i % 2][i / 2] = w[i / LANES][i % LANES];
        }
    }
    memset(out + m->inputs, 0, (padded_inputs(m) - m->inputs) * sizeof(Pair));
    return out;
}

INLINE void copy_lane(float *out, const Pair *w, i64 lane, i64 inputs) {
    for (i64 k = 0; k < inputs; k++) out[k] = ((const float *)w[k])[lane % 2 * LANES + lane / 2];
}

// Reads the panel once for all neighbouring ids that lie in it.
static void read_outputs_from(const void *shared, i64 first, int thread) {
    const Conversion *job = shared;
    const Matrix *m = job->from;
    const i64 index = job->ids[first] / PANEL;
    if (first && job->ids[first - 1] / PANEL == index) return;
    const Pair *w = read_panel(job->scratch + thread * scratch_bytes(m), m, index);
    for (i64 n = first; n < job->count && job->ids[n] / PANEL == index; n++)
        copy_lane(job->dense + n * m->inputs, w, job->ids[n] % PANEL, m->inputs);
}

// The weights of some outputs, as in an embedding: [count][input].
i64 read_outputs(float *out, const Matrix *m, const i64 *ids, i64 count, i64 threads) {
    for (i64 n = 0; n < count; n++)
        if (ids[n] < 0 || ids[n] >= m->outputs) return UNKNOWN_TOKEN;
    const Conversion job = {.from = m, .ids = ids, .count = count, .dense = out};
    return WITH_TEAM(count > 1 ? threads : 1, convert(team, job, m, read_outputs_from, count));
}

static void pack_twelve_at(const void *shared, i64 index, int thread) {
    const Conversion *job = shared;
    const Matrix *m = job->to;
    const i64 inputs = m->inputs, lanes = MIN(PANEL, m->outputs - index * PANEL);
    halves *w = (halves *)(job->scratch + thread * scratch_bytes(m));
    if (lanes < PANEL) memset(w, 0, inputs * sizeof(halves));
    for (i64 first = 0; first < inputs; first += 128)  // so much of the panel stays in the first-level cache
        for (i64 i = 0; i < lanes; i++) {
            const uint16_t *row = job->plain + (index * PANEL + i) * inputs;
            for (i64 k = first; k < MIN(first + 128, inputs); k += 4)
                UNROLLED for (int j = 0; j < 4; j++) ((uint16_t *)(w + k + j))[i] = row[k + j];
        }
    Correction *corrections = (Correction *)m->corrections + index * job->room;
    float *scales = (float *)m->scales + index * PANEL;
    job->counts[index] = pack_twelve_panel((Quad *)panel_at(m, index), scales, corrections, job->room, w, inputs);
}

// Fills `m`, whose corrections have `room` for each panel, and counts them as `pack_twelve_panel` does.
i64 pack_twelve(const Matrix *m, i64 *counts, i64 room, const uint16_t *plain, i64 threads) {
    const Conversion job = {.to = m, .plain = plain, .counts = counts, .room = room};
    return WITH_TEAM(threads, convert(team, job, m, pack_twelve_at, CEILING(m->outputs, PANEL)));
}

static void quantize_at(const void *shared, i64 index, int thread) {
    const Conversion *job = shared;
    const Matrix *m = job->to;
    Pair *w = read_panel(job->scratch + thread * scratch_bytes(m), job->from, index);
    if (m->format == INT4) quantize_panel((char *)panel_at(m, index), w, m->inputs, job->feedback, 4);
    else quantize_panel((char *)panel_at(m, index), w, m->inputs, job->feedback, 8);
}

// `feedback` may be null. See quantize.h.
i64 quantize(const Matrix *to, const Matrix *from, const float *feedback, i64 threads) {
    const Conversion job = {.from = from, .to = to, .feedback = (const Feedback *)feedback};
    return WITH_TEAM(threads, convert(team, job, to, quantize_at, CEILING(to->outputs, PANEL)));
}

// Inputs as quantised weights meet them: [supergroup][row][SUPERGROUP].
void mix_rows(float *out, const float *x, i64 rows, i64 inputs) {
    for (i64 row = 0; row < rows; row++)
        for (i64 first = 0; first < inputs; first += SUPERGROUP)
            mix_inputs(out + first * rows + row * SUPERGROUP, x + row * inputs, inputs, first);
}
