#include "plan/ascend/report.h"

namespace fourstroke::ascend {
namespace {

const char* kernel_name(const KernelPlan& plan) {
  return plan.design.kv_splits > 1 ? "ascend-attention+combine" : "ascend-attention";
}

const char* type_name(const Workload& workload) { return workload.bfloat16 ? "bfloat16" : "float16"; }

std::string decimal(double value) { return concat(std::fixed, std::setprecision(1), value); }

class Report {
 public:
  Report(const KernelPlan& plan, const Evidence& evidence)
      : plan_(plan),
        evidence_(evidence),
        chip_(plan.chip),
        workload_(plan.workload),
        design_(plan.design),
        layout_(plan.tiling.layout),
        limits_(find_limits(plan)) {}

  std::string write() {
    summary();
    decisions();
    section("Optimization strategy");
    basic_block();
    pipeline();
    synchronization();
    balance();
    specialization();
    variant();
    buffers();
    checklist();
    return text_;
  }

 private:
  template <class... Parts>
  void line(const Parts&... parts) {
    text_ += concat(parts..., '\n');
  }
  void section(const char* title) { line("\n## ", title, '\n'); }
  void subsection(const char* title) { line(text_.ends_with("\n\n") ? "" : "\n", "### ", title, '\n'); }
  void table(std::initializer_list<const char*> columns) {
    std::string rule;
    for (const char* column : columns) {
      text_ += concat("| ", column, ' ');
      rule += "|---";
    }
    line("|\n", rule, '|');
  }
  template <class... Cells>
  void row(const Cells&... cells) {
    line(concat("| ", cells, ' ')..., '|');
  }

  void summary() {
    line("# Attention on the Ascend ", chip_.name, '\n');
    line("Batch ", workload_.batch, ", ", workload_.kv_heads * workload_.group, " query heads on ", workload_.kv_heads,
         " KV heads, ", workload_.q_len, " queries, up to ", workload_.longest_keys, " keys, widths ",
         workload_.head_dim, " and ", workload_.v_head_dim, ", ", type_name(workload_), ", ", workload_.layout,
         workload_.rule.causal ? ", causal." : ", not causal.", '\n');
    line("Times are closed-form estimates. The kernel has ", kVerification, '.');
  }

  void decisions() {
    section("Decisions");
    table({"decision", "value", "bound"});
    for (const Decision& decision : kDecisions) {
      std::string reason = plan_.pinned.*decision.field != 0 ? "set by the caller" : "chosen with the others, as below";
      for (const Limit& limit : limits_) {
        if (limit.decision.field == decision.field) reason = limit.reason;
      }
      row(decision.name, decision.text(design_.*decision.field), reason);
    }
  }

  void basic_block() {
    const Roofline& roofline = plan_.roofline;
    const double peak_gflops = 2 * workload_.macs_per_cycle() * chip_.cores * chip_.gigahertz;
    subsection("Basic block");
    line("- mEff x Bk: ", design_.m_eff(), " x ", design_.block_kv, " (Bq ", design_.block_q, " x ",
         design_.heads_per_task, " heads), through L0 in base blocks of K_BASE ", design_.k_base, " by ",
         design_.n_base);
    line("- AI_HBM = 2 mEff / sizeof(T): ", 2 * design_.m_eff() / workload_.stored_bytes(),
         " FLOP a byte, against a ridge of ", decimal(peak_gflops / chip_.hbm_gb_per_s));
    line("- HBM traffic with L2 counted: ", decimal(roofline.hbm_bytes / 1e6), " MB; L2 holds ",
         decimal(100 * roofline.l2_hit_rate), "% of what is read again");
    line("- Ceilings: memory ", decimal(roofline.hbm_us), " us, L2 ", decimal(roofline.l2_us), " us, cube ",
         decimal(roofline.cube_us), " us, cross-core ", decimal(roofline.cross_core_us), " us");
    line("- Waits for slots: ", decimal(roofline.waits_us),
         " us; launch and filling the pipeline: ", decimal(roofline.fixed_us), " us more");
    line("- Regime: ", roofline.regime(), "-bound, estimated at ", decimal(roofline.estimated_us()), " us");
    line("- V1 mode: ", design_.slice_rows == design_.core_rows() ? "V1-fit" : "V1-chunk", ", ", design_.slice_rows,
         " of each vector core's ", design_.core_rows(), " rows at a time; V2 is sliced alike");
    line("- Softmax: ", design_.softmax == kSoftmaxApi
                            ? "SoftmaxFlashV2, which the vendor does not list for kernels without a TPipe"
                            : "basic vector calls");
  }

  void pipeline() {
    const Schedule& schedule = plan_.tiling.schedule;
    subsection("Pipeline");
    line("- Stages: ", design_.stages);
    line("- Ring buffer depth: PRELOAD_N = ", schedule.c2_lag);
    line("- Stage order: ", stroke_order(schedule), ", across tiles and tasks");
    line(
        "- Reason: the cube starts ", schedule.c2_lag, " more tiles while V1 has the first. ",
        schedule.v2_before_v1 ? "V2 goes before V1 and frees a slot for it" : "V1 goes before V2 and so feeds C2 early",
        ", which leaves ", schedule.tiles_in_flight, " tiles in flight between them");
    line("- Slot addressing: a mask for the tile ring; counters that wrap by comparison for the rest\n");
    table({"slot", "formula", "counter"});
    row("scores (S)", concat("loop % ", layout_.scores.slots), "tiles with keys");
    row("weights (P)", concat("loop % ", layout_.weights.slots), "tiles with keys");
    row("products (PV)", concat("loop % ", layout_.products.slots), "tiles with keys");
    row("rescale", concat("loop % ", layout_.rescale.slots), "tiles");
    row("row_max, row_sum", concat("mloop % ", layout_.row_max.slots), "tasks");
    row("queries (L1)", concat("mloop % ", layout_.queries.slots), "tasks with keys");
    row("keys_values (L1 rotation)", concat("load % ", layout_.keys_values.slots), "loads of K or V");
    row("accumulator (O_acc)", "one for each vector core", "none: V2 takes tasks in order");
    row("tile ring", concat("loop & ", kTileRing - 1), "tiles");
  }

  void synchronization() {
    const bool direct = design_.handoff == kOnChip;
    const char* reader = direct ? "AIV V" : "AIV MTE2";
    subsection("Cross-core synchronization");
    line("- Granularity: per stage, with ", design_.vector_cores == 1 ? "one vector core" : "both vector cores",
         " working");
    line("- Primitive: CrossCoreSetFlag and CrossCoreWaitFlag in mode ", chip_.sync_mode(),
         chip_.has_direct_paths() ? "; the cube core adds 16 to an id for the second vector core"
                                  : "; a wait stalls the whole core");
    line("- Buffer strategy: S ", design_.score_slots, " slots, P ", design_.p_slots, ", PV ", design_.pv_slots,
         direct ? concat("; Fixpipe to UB with dualDstCtl = ", design_.vector_cores - 1, ", and P from UB to L1")
                : "; all through GM");
    line("- GM self-read segment: ",
         design_.o_acc == kInUb ? "none, O_acc stays in UB" : "O_acc, in a class that fences tiles with MTE3_MTE2");
    line("- `PipeBarrier<PIPE_ALL>` positions: the end of each kernel, on each core (", planned_barriers(plan_.tiling),
         " expected in all)\n");
    table({"flag id", "meaning", "set on", "awaited on"});
    row(kScoresReady, "S ready", "AIC FIX", reader);
    row(kScoresFree, "S slot free", reader, "AIC FIX");
    row(kWeightsReady, "P ready", "AIV MTE3", direct ? "AIC MTE1" : "AIC MTE2");
    row(kProductsReady, "PV ready", "AIC FIX", reader);
    row(kProductsFree, "PV slot free", reader, "AIC FIX");
    if (layout_.widened.slots > 0) row(kWidenedReady, "K and V widened", "AIV MTE3", "AIC MTE2");
    if (design_.balance != kDynamic) return;
    row(kTaskReady, "next task drawn", "AIC S", "AIV S");
    row(kTaskTaken, "next task read", "AIV S", "AIC S");
  }

  void balance() {
    subsection("Load balance");
    line("- Tasks: ", plan_.tiling.tasks, " on ", design_.cores_used, " of ", chip_.cores, " cores");
    line("- Core utilization: ", decimal(100 * plan_.roofline.core_use), "% (estimate)");
    line("- Strategy: ", std::array{"zigzag", "round robin", "dynamic"}.at(design_.balance - kZigzag),
         workload_.edges() > 0 ? ", long tasks first, hidden tiles pruned" : "");
    line("- Split-KV: ", design_.kv_splits > 1 ? concat(design_.kv_splits, " splits and a combine kernel") : "off",
         ". From ", kSplitFromKeys, " keys on, the planner splits if that fills idle cores, into splits of at least ",
         kKeysPerSplit);
  }

  void specialization() {
    const int arch = chip_.architecture();
    const char* handoff = design_.handoff == kOnChip ? "hand-off on chip" : "hand-off through GM";
    subsection("Compile-time specialization");
    line("- Build target: architecture ", arch);
    line("- constexpr: ", type_name(workload_), ", ", name_of(workload_.numbers), ", ", handoff);
    line(
        "- Run time: lengths, masks, pages, layout strides, tile sizes, slot counts, stage order, O_acc placement, "
        "split-KV");
    line("- Dummy block: yes, in a `__mix__(1, 2)` kernel");
    line("- constexpr cascade: architecture ", arch, " -> sync mode ", chip_.sync_mode(), " and L0A layout -> ",
         name_of(workload_.numbers), " for Q, K, V and P -> ", handoff, " -> the pipes that wait");
  }

  void variant() {
    const char* form = workload_.kv_heads == 1 ? "MQA" : "GQA";
    subsection("Variant");
    line("- ", workload_.group == 1 ? "MHA" : form, ": gMaxPerTask = ", design_.heads_per_task, " of ", workload_.group,
         ", so a block of queries reads K and V in ", plan_.tiling.head_blocks,
         plan_.tiling.head_blocks == 1 ? " pass" : " passes");
    if (workload_.latent) line("- MLA: V is a view of K, and each latent tile stays in L1 from C1 to C2");
    if (workload_.rope_dim != 0)
      line("- hasRope: ", workload_.rope_dim, " more columns of Q and K are loaded beside the others in L1");
    if (workload_.has_left_side || workload_.has_right_side)
      line("- Sliding window with ", workload_.rule.keep_first, " kept keys: the tiles between them are skipped");
    if (workload_.chunked())
      line("- Chunks of ", workload_.rule.chunk, " positions: the tiles of other chunks are skipped");
    if (workload_.block_rows != 0) {
      line("- Block mask of ", workload_.block_rows, " x ", workload_.block_keys, ", about ",
           decimal(100 * workload_.block_density), "% true");
    }
    if (workload_.mask_bytes != 0) line("- V1 fetches the mask a slice at a time, and adds it to the scores");
    if (workload_.softcap != 0)
      line("- Softcap: tanh from ", workload_.softcap <= kQuickSoftcap ? "one exponential" : "a continued fraction");
    if (workload_.numbers != Numbers::plain) {
      line("- ", name_of(workload_.numbers), ": a prepare kernel gathers the scales; ",
           workload_.numbers == Numbers::antiquant ? "V0 widens K and V a tile ahead of C1"
                                                   : "V1 quantizes P, and sums it before that");
    }
    if (workload_.output >= OutputType::mxfp8)
      line("- The output is quantized to ", workload_.output == OutputType::int8 ? "INT8" : "MXFP8",
           " after its division");
    if (workload_.paged())
      line("- Paged K and V: a tile takes one copy for each page of ", workload_.kv_tokens, " keys");
    if (workload_.packed) line("- Packed batch: each core finds a task's sequence by bisection");
  }

  void buffers() {
    section("Buffers");
    table({"memory", "used (bytes)", "capacity", "contents (slots x bytes)"});
    for (const Memory memory : kLocalMemories) {
      row(name_of(memory), plan_.footprint.used(memory), chip_.capacity(memory), list_buffers(layout_, memory));
    }
    row("GM workspace", plan_.workspace_bytes(), "", list_buffers(layout_, Memory::gm));
    line("\nUB is that of one vector core. Workspace slots are for each AI core, partial results for each task.");
  }

  void checklist() {
    section("Checklist");
    table({"id", "check", "result", "basis", "evidence"});
    for (const Check& check : run_checklist(plan_, limits_, evidence_)) {
      row(check.id, check.title,
          !check.ok           ? "**FAILED**"
          : check.needs_run() ? "open"
                              : "ok",
          check.basis_text(), check.detail);
    }
  }

  const KernelPlan& plan_;
  const Evidence& evidence_;
  const Chip& chip_;
  const Workload& workload_;
  const Design& design_;
  const BufferLayout& layout_;
  std::vector<Limit> limits_;
  std::string text_;
};

}  // namespace

std::string design_report(const KernelPlan& plan, const Evidence& evidence) { return Report(plan, evidence).write(); }

JsonObject to_json(const KernelPlan& plan, const Evidence& evidence) {
  JsonObject json;
  json.add("version", 1).add("target", target_of(plan.chip)).add("kernel", kernel_name(plan));
  for (const Decision& decision : kDecisions) {
    const uint32_t value = plan.design.*decision.field;
    decision.words[0] != nullptr ? json.add(decision.name, decision.text(value)) : json.add(decision.name, value);
  }
  JsonObject buffers;
  for (const Memory memory : kLocalMemories) {
    buffers.add(name_of(memory),
                JsonObject().add("used", plan.footprint.used(memory)).add("capacity", plan.chip.capacity(memory)));
  }
  const std::vector<Limit> limits = find_limits(plan);
  JsonObject bounds;
  for (const Limit& limit : limits) bounds.add(limit.decision.name, limit.reason);
  std::vector<JsonObject> checks;
  for (const Check& check : run_checklist(plan, limits, evidence)) {
    checks.emplace_back().add("id", check.id).add("ok", check.ok).add("needs_run", check.needs_run());
    checks.back().add("basis", check.basis_text()).add("detail", concat(check.title, ": ", check.detail));
  }
  json.add("m_eff", plan.design.m_eff()).add("tasks", plan.tiling.tasks).add("workspace_bytes", plan.workspace_bytes());
  json.add("regime", plan.roofline.regime()).add("estimated_us", plan.roofline.estimated_us());
  return json.add("buffers", buffers).add("bounds", bounds).add("checks", checks);
}

}  // namespace fourstroke::ascend
