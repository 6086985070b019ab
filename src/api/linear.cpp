#include "narrowcast/linear.hpp"

#include <algorithm>
#include <utility>

#include "api/activation.hpp"
#include "api/arguments.hpp"
#include "api/geometry.hpp"
#include "api/linear_problem.hpp"
#include "api/message.hpp"
#include "api/operand.hpp"
#include "api/routing.hpp"
#include "cpu_ref/reference.hpp"
#include "matmul/run.hpp"
#include "narrowcast/experts.hpp"
#include "narrowcast/formats/scalar.hpp"
#include "narrowcast/problem/linear.hpp"

namespace narrowcast {
namespace {

using api::Access;
using api::batch_count;
using api::describe;
using api::has_offset;
using api::holds_values;
using api::invalid;
using api::matrix_rows;
using api::PartNames;

// Null if the two can be multiplied.
const char* misfit(const Factor& a, const Factor& w) {
  const Dims& x = a.view.shape;
  const Dims& y = w.view.shape;
  if (holds_values(w)) return "the weight must be quantized, or FP8 or int8 codes";
  if (a.prepacked) return "only a weight can be prepacked";
  if (y.rank() < 2) return "the weight must be [..., N, K]";
  if (x.back() != y.back()) return "their last dimensions must be equal";
  if (y.rank() > 2 && x.rank() != 2 &&
      !(x.rank() == y.rank() && std::equal(x.begin(), x.end() - 2, y.begin())))
    return "their batch dimensions must be equal, unless one of them has two dimensions";
  const bool fits = !holds_values(a) || a.view.data.dtype == DType::fp16 || a.view.data.dtype == DType::bf16;
  return fits ? nullptr : "a must be fp16, bf16 or quantized";
}

// In all that `misfit` reads, so that it need only see one of them.
bool alike(const Factor& gate, const Factor& up) {
  return gate.view.shape == up.view.shape && gate.view.scheme == up.view.scheme && gate.plain == up.plain &&
         gate.prepacked == up.prepacked && has_offset(gate) == has_offset(up) &&
         holds_values(gate) == holds_values(up);
}

class LinearCall {
 public:
  LinearCall(const Factor& a, const Factor& w, const Factor* w_up, const TensorView& out,
             const LinearOptions& options, const SegmentsView* segments = nullptr)
      : a_(a), w_(w), w_up_(w_up), out_(out), options_(options), segments_(segments) {}

  Status run(const Context& context) {
    NC_RETURN_IF_ERROR(reduce());
    if (context.device.is_gpu() && !problem_.grouped) {
      const size_t usable = std::min(context.workspace.size(), matmul::kMaxWorkspace);
      arguments_.workspace(context.workspace, std::max(linear_workspace_size(a_, w_), usable));
    }
    NC_RETURN_IF_ERROR(arguments_.finish());
    NC_RETURN_IF_ERROR(api::check_invariance(context, "a", problem_));
    return api::multiply(context, problem_, options_.plan);
  }

  Status survey(const Context& context, LinearSurvey& result) {
    NC_RETURN_IF_ERROR(reduce());
    NC_RETURN_IF_ERROR(arguments_.finish());
    result = {};
    return context.device.is_gpu() ? matmul::survey(context, problem_, result) : Status();
  }

  Status check(problem::Linear& problem) {
    NC_RETURN_IF_ERROR(reduce());
    problem = problem_;
    return arguments_.finish();
  }

 private:
  Status check_fit() const {
    const std::string_view w_name = w_up_ != nullptr ? api::kGateNames.data : api::kWeightNames.data;
    NC_RETURN_IF_ERROR(validate(a_.view.shape, a_.view.scheme));
    NC_RETURN_IF_ERROR(validate(w_.view.shape, w_.view.scheme));
    const bool ranks_fit = segments_ == nullptr || (a_.view.shape.rank() == 2 && w_.view.shape.rank() == 3);
    if (const char* why = ranks_fit ? misfit(a_, w_) : "a grouped product takes [rows, K] and [E, N, K]")
      return invalid("a is ", describe(a_), ", and ", w_name, " is ", describe(w_), "; ", why);
    if (w_up_ != nullptr && !alike(w_, *w_up_)) {
      return invalid("w_gate is ", describe(w_), ", and w_up is ", describe(*w_up_),
                     "; they must have one shape and one scheme");
    }
    NC_RETURN_IF_ERROR(api::check_activation(options_.activation, options_.swiglu, w_up_ != nullptr));
    if (w_up_ == nullptr && (options_.bias_up.present() || options_.scale_up != 1))
      return invalid("bias_up and scale_up belong to gated_linear; leave them out");
    return {};
  }

  Status reduce() {
    NC_RETURN_IF_ERROR(check_fit());
    const Dims& x = a_.view.shape;
    const Dims& y = w_.view.shape;
    const Dims out_shape =
        segments_ == nullptr ? linear_shape(a_, w_) : grouped_linear_shape(a_, w_, *segments_);
    NC_RETURN_IF_ERROR(validate(out_shape, Scheme{}));

    if (segments_ == nullptr) {
      // With one weight, a's matrices join into one, unless their scales' tiles would not line up.
      const bool joined = y.rank() == 2 && a_.view.scheme.block != Block::tile();
      problem_.batches = joined ? 1 : batch_count(out_shape);
      problem_.m = problem_.out_matrix_rows = matrix_rows(x) * (joined ? batch_count(x) : 1);
    } else {
      problem_.grouped = true;
      problem_.batches = y[0];
      problem_.m = out_shape[0];
      problem_.segments =
          api::segments(arguments_, *segments_, {.experts = y[0], .rows = out_shape[0], .input_rows = x[0]});
    }
    problem_.n = matrix_rows(y);
    problem_.k = x.back();
    problem_.activation = options_.activation;
    problem_.swiglu = options_.swiglu;
    problem_.gated = w_up_ != nullptr;
    problem_.batch_invariant = options_.batch_invariant;
    problem_.fast_accum = options_.fast_accum && !options_.batch_invariant;
    problem_.a = api::operand(arguments_, a_, {api::kActivationNames, false, problem_.batches > 1});
    if (problem_.gated) {
      problem_.w[0] = weight(api::kGateNames, w_, "bias_gate", options_.bias, options_.scale);
      problem_.w[1] = weight(api::kUpNames, *w_up_, "bias_up", options_.bias_up, options_.scale_up);
    } else {
      problem_.w[0] = weight(api::kWeightNames, w_, "bias", options_.bias, options_.scale);
    }
    return reduce_output(out_shape);
  }

  Status reduce_output(const Dims& shape) {
    if (!formats::holds_codes(out_.dtype)) {
      if (!formats::holds_floats(out_.dtype))
        return invalid("out is ", out_.dtype, "; it must be fp32, fp16, bf16, FP8 or int8");
      if (options_.out_scale.present() || options_.out_offset.present() || options_.out_scale_value != 1 ||
          options_.out_offset_value != 0) {
        return invalid("out is ", out_.dtype, "; out_scale and out_offset need an FP8 or int8 output");
      }
    }
    problem_.out_dtype = out_.dtype;
    problem_.out = arguments_.rows("out", out_, {out_.dtype, shape}, Access::write);
    problem_.out_scale = channel_values("out_scale", options_.out_scale, options_.out_scale_value);
    problem_.out_offset = channel_values("out_offset", options_.out_offset, options_.out_offset_value);
    return {};
  }

  problem::Weight weight(const PartNames& names, const Factor& factor, std::string_view bias_name,
                         const TensorView& bias, float multiplier) {
    problem::Weight result{
        api::operand(arguments_, factor, {names, true, problem_.batches > 1}), {}, multiplier};
    if (bias.present() && problem_.grouped) {
      const problem::Matrix rows =
          arguments_.float_rows(bias_name, bias, {problem_.batches, problem_.n}, Access::read);
      result.bias = {rows.data, bias.dtype};
      result.matrix_bias_bytes = rows.row_bytes;
    } else if (bias.present()) {
      result.bias = for_each_channel(bias_name, bias);
    }
    return result;
  }

  problem::Array for_each_channel(std::string_view name, const TensorView& view) {
    return arguments_.float_array(name, view, {.shape = {problem_.n}, .strides = {1}}, Access::read);
  }

  problem::ChannelValues channel_values(std::string_view name, const TensorView& view, float value) {
    if (!view.present()) return {.value = value};
    if (api::element_count(view.shape) != 1) return {for_each_channel(name, view), 1};
    return {arguments_.float_array(name, view, {.shape = {1}, .strides = {1}}, Access::read)};
  }

  const Factor& a_;
  const Factor& w_;
  const Factor* w_up_;
  const TensorView& out_;
  const LinearOptions& options_;
  const SegmentsView* segments_;
  api::Arguments arguments_;
  problem::Linear problem_;
};

}  // namespace

Status api::linear_problem(const Factor& a, const Factor& w, const Factor* w_up, const TensorView& out,
                           const LinearOptions& options, problem::Linear& problem,
                           const SegmentsView* segments) {
  return LinearCall(a, w, w_up, out, options, segments).check(problem);
}

// Rows that are not aligned would go to another family, which adds in another order.
Status api::check_invariance(const Context& context, std::string_view name, const problem::Linear& problem) {
  if (!problem.batch_invariant || !context.device.is_gpu() || problem.empty() || problem.k == 0) return {};
  const problem::Matrix& rows = problem.a.data;
  const bool one_row = problem.a.matrix_bytes == 0 && problem.input_rows() <= 1;
  const bool apart = rows.row_bytes % 16 == 0 && rows.row_bytes >= int64_t{problem.k} * problem.a.bits() / 8;
  if (reinterpret_cast<uintptr_t>(rows.data) % 16 == 0 && (one_row || apart)) return {};
  return invalid("batch_invariant needs the rows of ", name,
                 " to follow each other, and to start at multiples of 16 bytes; copy them");
}

Status api::multiply(const Context& context, const problem::Linear& problem,
                     const std::optional<LinearPlan>& plan, bool* requantized) {
  if (context.device.is_gpu()) return matmul::run(context, problem, plan, requantized);
  cpu_ref::run(context, problem);
  return {};
}

Factor::Factor(const TensorView& tensor)
    : view{.scheme = {formats::format_of(tensor.dtype)}, .shape = tensor.shape, .data = tensor},
      plain(true) {}

Factor::Factor(const PrepackedView& w)
    : view{.scheme = w.scheme,
           .shape = w.shape,
           .data = TensorView::contiguous(w.memory.data(), DType::uint8, {std::ssize(w.memory)}),
           .offset = {.dtype = w.offset_dtype}},
      prepacked(true) {}

Dims linear_shape(const Factor& a, const Factor& w) {
  const Dims& x = a.view.shape;
  const Dims& y = w.view.shape;
  if (x.rank() == 0 || misfit(a, w) != nullptr) return {0};
  Dims shape = y.rank() > 2 ? y : x;
  if (y.rank() > 2) shape[y.rank() - 2] = matrix_rows(x);
  shape.back() = matrix_rows(y);
  return shape;
}

size_t linear_workspace_size(const Factor& a, const Factor& w) {
  if (!has_offset(a) || !validate(w.view.shape, w.view.scheme).ok()) return 0;
  const uint64_t rows = batch_count(w.view.shape) * matrix_rows(w.view.shape);
  return std::min<uint64_t>(matmul::kMaxWorkspace, matmul::weight_sum_bytes(2 * rows));
}

size_t fastest_linear_workspace_size(Device device, const Factor& a, const Factor& w) {
  const size_t needed = linear_workspace_size(a, w);
  const Dims shape = linear_shape(a, w);
  if (!device.is_gpu() || !validate(shape, Scheme{}).ok() || api::element_count(shape) == 0) return needed;
  const uint64_t rows = api::element_count(shape) / shape.back();
  const bool sums_tokens = has_offset(w) && !holds_values(a);
  const size_t sums =
      sums_tokens ? std::min<uint64_t>(matmul::kMaxWorkspace, matmul::weight_sum_bytes(rows)) : 0;
  return std::max({needed, sums, matmul::split_workspace_size(device, rows, shape.back())});
}

Status linear(const Context& context, const Factor& a, const Factor& w, const TensorView& out,
              const LinearOptions& options) {
  return LinearCall(a, w, nullptr, out, options).run(context);
}

Status gated_linear(const Context& context, const Factor& a, const Factor& w_gate, const Factor& w_up,
                    const TensorView& out, const LinearOptions& options) {
  return LinearCall(a, w_gate, &w_up, out, options).run(context);
}

Status survey_linear(const Context& context, const Factor& a, const Factor& w, const Factor* w_up,
                     const TensorView& out, const LinearOptions& options, LinearSurvey& survey) {
  return LinearCall(a, w, w_up, out, options).survey(context, survey);
}

Dims grouped_linear_shape(const Factor& a, const Factor& w, const SegmentsView& segments) {
  const Dims& rows = segments.sources.present() ? segments.sources.shape : a.view.shape;
  return {rows.rank() == 0 ? 0 : rows[0], matrix_rows(w.view.shape)};
}

Status grouped_linear(const Context& context, const Factor& a, const Factor& w, const SegmentsView& segments,
                      const TensorView& out, const LinearOptions& options) {
  return LinearCall(a, w, nullptr, out, options, &segments).run(context);
}

Status grouped_gated_linear(const Context& context, const Factor& a, const Factor& w_gate, const Factor& w_up,
                            const SegmentsView& segments, const TensorView& out,
                            const LinearOptions& options) {
  return LinearCall(a, w_gate, &w_up, out, options, &segments).run(context);
}

Status survey_grouped_linear(const Context& context, const Factor& a, const Factor& w, const Factor* w_up,
                             const SegmentsView& segments, const TensorView& out,
                             const LinearOptions& options, LinearSurvey& survey) {
  return LinearCall(a, w, w_up, out, options, &segments).survey(context, survey);
}

void set_warning_handler(WarningHandler handler) { matmul::set_warning_handler(handler); }

Status matmul_families(const DeviceFacts& facts, std::vector<std::string_view>& names) {
  matmul::FamilySet usable;
  NC_RETURN_IF_ERROR(matmul::families_in_use(facts, usable));
  names.clear();
  for (size_t index = 0; index < matmul::families().size(); ++index) {
    if (usable[index]) names.push_back(matmul::families()[index]->name);
  }
  return {};
}

}  // namespace narrowcast
