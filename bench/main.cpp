#include <benchmark/benchmark.h>

#include <cstdio>
#include <exception>
#include <fstream>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "api/message.hpp"
#include "bench/command_line.hpp"
#include "bench/expert_workload.hpp"
#include "bench/product_workload.hpp"
#include "bench/report.hpp"
#include "bench/workload.hpp"

namespace narrowcast::bench {
namespace {

class Runner {
 public:
  explicit Runner(Options options) : options_(std::move(options)) {
    device_ = options_.device.value_or(gpu_count() > 0 ? Device::gpu(0) : Device::cpu());
    DeviceFacts facts{.name = "CPU, one thread"};
    if (device_.is_gpu()) {
      support::require(gpu_facts(device_.index, facts));
    } else if (!options_.device) {
      std::printf("Using the CPU: %s\n", gpu_facts(0, facts).message().c_str());
    }
    const char* launch = facts.dependent_launch && !options_.plain_launch ? "dependent" : "plain";
    const std::string dtype(name(options_.dtype));
    std::printf("%s; %s values; %s launches\n\n", facts.name.c_str(), dtype.c_str(), launch);
    device_name_ = facts.name;
    benchmark::AddCustomContext("device", facts.name);
    benchmark::AddCustomContext("dtype", dtype);
    benchmark::AddCustomContext("launch", launch);

    if (options_.product_shapes.empty())
      options_.product_shapes =
          device_.is_gpu() ? standard_product_shapes() : std::vector{ProductShape{16, 256, 1024}};
    if (options_.expert_shapes.empty())
      options_.expert_shapes =
          device_.is_gpu() ? standard_expert_shapes() : std::vector{ExpertShape{16, 8, 2, 256, 128}};
    if (!options_.shapes.empty()) return;
    options_.shapes = standard_shapes();
    if (!device_.is_gpu()) std::erase_if(options_.shapes, [](Shape shape) { return shape.rows > 1024; });
  }

  bool run() {
    for (const Operation& operation : options_.operations) {
      for (const Shape shape : options_.shapes) {
        for (const Variant& variant : options_.variants) add(operation, shape, variant);
      }
    }
    for (const Product& product : options_.products) {
      for (const ProductShape shape : options_.product_shapes) add(product, shape);
    }
    for (const Product& layer : options_.expert_layers) {
      for (const ExpertShape shape : options_.expert_shapes) add(layer, shape);
    }
    std::ofstream json;
    if (!options_.json.empty()) json.open(options_.json);
    if (json.fail()) throw std::runtime_error(options_.json + " cannot be written");
    TableReporter reporter;
    benchmark::RunSpecifiedBenchmarks(&reporter);
    if (json.is_open()) reporter.write_json(json, device_name_);
    return !failed_;
  }

 private:
  void add(const Operation& operation, Shape shape, const Variant& variant) {
    const std::string key =
        operation.name + "/" + std::to_string(shape.rows) + "x" + std::to_string(shape.columns);
    const std::string suffix = variant.name.empty() ? "" : "/" + variant.name;
    add(key + suffix, [=, this](benchmark::State& state) {
      state.SetLabel(operation.name + suffix);
      measure(state, kept(workload_, key, operation, shape, options_.dtype), variant.choices);
    });
  }

  void add(const Product& product, ProductShape shape) {
    const std::string key = api::text(product.name, "/", shape.m, "x", shape.n, "x", shape.k);
    for (const auto& plan : chosen_plans([&] { return ProductWorkload::plans(device_, product, shape); })) {
      add(plan ? key + "/" + name(*plan) : key, [=, this](benchmark::State& state) {
        measure(state, kept(product_workload_, key, product, shape), plan,
                {.plain_launch = options_.plain_launch});
      });
    }
  }

  void add(const Product& layer, ExpertShape shape) {
    using Part = ExpertWorkload::Part;
    const std::string key = api::text(layer.name, "/", shape.tokens, "x", shape.experts, "x", shape.k, "x",
                                      shape.hidden, "x", shape.intermediate);
    const auto add_part = [&](const std::string& title, Part part, const std::optional<LinearPlan>& plan) {
      add(plan ? title + "/" + name(*plan) : title, [=, this](benchmark::State& state) {
        const ExpertWorkload& workload = kept(expert_workload_, key, layer, shape);
        const plan::Choices choices{.plain_launch = options_.plain_launch};
        workload.check(part, plan, choices);
        report(state, workload.time(part, plan, choices), workload.bytes_moved(part),
               workload.operations(part));
      });
    };
    add_part(key, Part::layer, {});
    if (!options_.plans_given) return;
    for (const Part part : {Part::up, Part::down}) {
      for (const auto& plan :
           chosen_plans([&] { return kept(expert_workload_, key, layer, shape).plans(part); }))
        add_part(key + (part == Part::up ? "/up" : "/down"), part, plan);
    }
  }

  // The CPU has no plans, and gets one absent plan.
  std::vector<std::optional<LinearPlan>> chosen_plans(
      const std::function<std::vector<LinearPlan>()>& survey) const {
    if (!options_.plans.empty()) return {options_.plans.begin(), options_.plans.end()};
    std::vector<LinearPlan> legal = survey();
    if (legal.empty()) return {std::nullopt};
    legal.resize(std::min(legal.size(), options_.best_plans));
    return {legal.begin(), legal.end()};
  }

  // The variants of one operation and shape share a workload.
  template <class Work, class... Arguments>
  Work& kept(std::optional<Work>& slot, const std::string& key, const Arguments&... arguments) {
    if (key != workload_key_) {
      workload_.reset();
      product_workload_.reset();
      expert_workload_.reset();
    }
    workload_key_ = key;
    return slot ? *slot : slot.emplace(device_, arguments...);
  }

  void add(const std::string& title, const std::function<void(benchmark::State&)>& work) {
    const auto body = [=, this](benchmark::State& state) {
      try {
        work(state);
      } catch (const std::exception& error) {
        std::fprintf(stderr, "%s: %s\n", title.c_str(), error.what());
        state.SkipWithError(error.what());
        failed_ = true;
      }
    };
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): the registry owns it
    benchmark::RegisterBenchmark(title.c_str(), body)
        ->UseManualTime()
        ->Iterations(1)
        ->Unit(benchmark::kMicrosecond);
  }

  static void measure(benchmark::State& state, Workload& workload, const plan::Choices& choices) {
    workload.check(choices);
    const double floor = workload.floor_time(choices.plain_launch);
    const double time = workload.time(choices);
    while (state.KeepRunning()) state.SetIterationTime(time * 1e-6);
    state.counters["us"] = time;
    state.counters["GB/s"] = static_cast<double>(workload.bytes_moved()) / time / 1000;
    state.counters["floor_us"] = floor;
    state.counters["ratio"] = time / floor;
  }

  static void measure(benchmark::State& state, ProductWorkload& workload,
                      const std::optional<LinearPlan>& plan, const plan::Choices& choices) {
    workload.check(plan, choices);
    report(state, workload.time(plan, choices), static_cast<double>(workload.bytes_moved()),
           workload.operations());
  }

  static void report(benchmark::State& state, double time, double bytes, double operations) {
    while (state.KeepRunning()) state.SetIterationTime(time * 1e-6);
    state.counters["us"] = time;
    state.counters["GB/s"] = bytes / time / 1000;
    state.counters["TFLOP/s"] = operations / time / 1e6;
  }

  Options options_;
  Device device_;
  std::string device_name_;
  std::optional<Workload> workload_;
  std::optional<ProductWorkload> product_workload_;
  std::optional<ExpertWorkload> expert_workload_;
  std::string workload_key_;
  bool failed_ = false;
};

}  // namespace
}  // namespace narrowcast::bench

int main(int argc, char** argv) {
  using namespace narrowcast::bench;
  benchmark::Initialize(&argc, argv, [] { std::fputs(kUsage, stdout); });
  try {
    return Runner(parse({argv + 1, argv + argc})).run() ? 0 : 1;
  } catch (const std::invalid_argument& error) {
    std::fprintf(stderr, "narrowcast-bench: %s\n\n%s", error.what(), kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "narrowcast-bench: %s\n", error.what());
    return 1;
  }
}
