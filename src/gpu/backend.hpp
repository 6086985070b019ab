// Runs a checked problem on a GPU: plans it, then launches.
#pragma once

#include <optional>

#include "narrowcast/context.hpp"
#include "narrowcast/formats/linear_problem.hpp"
#include "narrowcast/formats/problem.hpp"
#include "narrowcast/linear.hpp"
#include "narrowcast/status.hpp"

namespace narrowcast::gpu {

Status run(const Context& context, const formats::QuantizeProblem& problem);
Status run(const Context& context, const formats::DequantizeProblem& problem);
Status run(const Context& context, const formats::CopyScalesProblem& problem);
Status run(const Context& context, const formats::FnuzCodesProblem& problem);
Status run(const Context& context, const formats::LinearProblem& problem,
           const std::optional<LinearPlan>& forced);
Status run(const Context& context, const formats::PrepackProblem& problem);
Status survey(const Context& context, const formats::LinearProblem& problem, LinearSurvey& survey);

}  // namespace narrowcast::gpu
