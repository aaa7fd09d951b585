#include "engine/live_model.h"

#include <exception>
#include <utility>

#include "base/given_source.h"
#include "base/memory_source.h"
#include "device/adapters.h"
#include "models/given_tensors.h"

namespace tailrace {
namespace {

/// A family's reader may read a small tensor's values at once, so those are always at hand.
bool is_small_tensor(const StoredTensor& tensor) { return tensor.shape.size() < 2; }

StoredTensor copied_to_host(StoredTensor tensor) {
  std::vector<std::byte> bytes(tensor.bytes());
  tensor.source->read(std::exchange(tensor.offset, 0), bytes);
  tensor.source = std::make_shared<MemorySource>(std::move(bytes), tensor.source->name());
  return tensor;
}

StoredTensor as_absent(StoredTensor tensor) {
  tensor.source = std::make_shared<AbsentSource>(tensor.name, tensor.bytes());
  tensor.offset = 0;
  return tensor;
}

/// The model's tensors, with the values of the large ones that `is_chosen` takes left out.
TensorSet with_absent(const Model& model, const std::function<bool(const std::string& name)>& is_chosen) {
  TensorSet tensors = model.origin->tensors;
  for (const StoredTensor& tensor : tensors.all()) {
    if (!is_small_tensor(tensor) && is_chosen(tensor.name)) tensors.replace(as_absent(tensor));
  }
  return tensors;
}

}  // namespace

LiveModel::LiveModel(Model model, RankGroup& group, StepLoop& loop, std::shared_ptr<AdapterTable> adapters,
                     bool has_nodes)
    : model_(std::move(model)),
      group_(group),
      loop_(loop),
      adapters_(std::move(adapters)),
      has_nodes_(has_nodes),
      copies_weights_(group.first().copies_weights()) {
  int slot = 0;
  for (const Lora& adapter : model_.decoder.lora.adapters) adapters_->add(adapter.name, slot++);
}

void LiveModel::close() {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  model_ = {};
}

std::unique_lock<std::mutex> LiveModel::begin() {
  std::unique_lock lock(mutex_);
  if (is_closed_) throw DeviceError("The engine is closed. Load the model again.");
  if (has_nodes_ || !model_.origin) {
    throw InvalidArgumentError("A model on several nodes cannot sleep or change while it runs. Start the nodes again.");
  }
  return lock;
}

std::string LiveModel::refusal() const {
  if (!are_weights_awake_ || !is_cache_awake_) return "The engine is asleep. Wake it first.";
  if (is_update_unfinished_) return "An update of the weights is unfinished. Send the rest, with finished set to true.";
  if (lost_.empty()) return {};
  return concat("The engine lacks ", lost_.size(), " of the tensors that updates gave, such as `", *lost_.begin(),
                "`, after a sleep at level 2 or an update that failed. Give them in an update.");
}

void LiveModel::change(Pause how, const std::function<void()>& work) {
  const CallerContext kept;
  loop_.pause(how);
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  std::string why_not = refusal();
  try {
    if (why_not.empty()) {
      load_weights();
      group_.allocate(are_caches_stale_);
    }
  } catch (const std::exception& error) {
    why_not = concat("The engine cannot serve until it is woken. ", error.what());
    is_cache_awake_ = false;
    if (!failure) failure = std::current_exception();
  }
  is_sleeping_ = !are_weights_awake_ || !is_cache_awake_;
  are_caches_stale_ |= !why_not.empty();
  loop_.resume(why_not, are_caches_stale_);
  are_caches_stale_ = !why_not.empty();
  if (failure) std::rethrow_exception(failure);
}

void LiveModel::load_weights() {
  if (!is_loaded_) group_.replace(model_, {});
  is_loaded_ = true;
}

void LiveModel::sleep(int level) {
  if (level != 1 && level != 2) throw InvalidArgumentError(concat("level is ", level, ", but should be 1 or 2."));
  const auto lock = begin();
  change(Pause::they_abort, [&] {
    are_weights_awake_ = is_cache_awake_ = is_loaded_ = false;
    if (level == 2 && !updated_.empty()) {
      lost_ = updated_;
      model_ = with_tensors(model_, with_absent(model_, [this](const auto& name) { return lost_.contains(name); }));
    }
    group_.sleep(level == 1);
  });
}

void LiveModel::wake(bool weights, bool cache) {
  const auto lock = begin();
  if (!is_sleeping_) return;
  change(Pause::they_wait, [&] {
    if (weights && copies_weights_) load_weights();
    are_weights_awake_ |= weights;
    is_cache_awake_ |= cache;
  });
}

void LiveModel::reset_prefix_cache() {
  const auto lock = begin();
  change(Pause::they_finish, [this] { are_caches_stale_ = true; });
}

void LiveModel::update_weights(const std::filesystem::path& folder, bool finished) {
  update_weights(read_weight_files(folder), finished);
}

void LiveModel::update_weights(const std::vector<StoredTensor>& tensors, bool finished) {
  const auto lock = begin();
  const CallerContext kept;
  std::vector<StoredTensor> matched = match_tensors(model_, tensors);
  TensorSet lasting = model_.origin->tensors;
  TensorSet now = copies_weights_ ? with_absent(model_, [](const auto& /*name*/) { return true; }) : TensorSet("");
  std::set<std::string> large;
  for (StoredTensor& tensor : matched) {
    const bool stays_on_host = is_small_tensor(tensor) || !copies_weights_;
    if (stays_on_host) tensor = copied_to_host(tensor);
    if (!is_small_tensor(tensor)) large.insert(tensor.name);
    lasting.replace(stays_on_host ? tensor : as_absent(tensor));
    if (copies_weights_) now.replace(tensor);
  }
  Model after = with_tensors(model_, std::move(lasting));
  const Model loaded = copies_weights_ ? with_tensors(model_, std::move(now)) : Model{};

  change(Pause::they_finish, [&] {
    // Weights that a sleep dropped must come from their files before the update is laid over them.
    if (copies_weights_) load_weights();
    are_weights_awake_ = are_caches_stale_ = is_update_unfinished_ = true;
    is_loaded_ = false;
    model_ = std::move(after);
    updated_.insert(large.begin(), large.end());
    lost_.insert(large.begin(), large.end());
    if (copies_weights_) group_.replace(loaded, {.model = true, .adapters = model_.decoder.lora.adapters.empty()});
    is_loaded_ = copies_weights_;
    for (const std::string& name : large) lost_.erase(name);
    is_update_unfinished_ = !finished;
  });
}

Model LiveModel::without_spare_adapters() const {
  Model model = model_;
  std::vector<Lora>& adapters = model.decoder.lora.adapters;
  for (int slot = 0; slot < std::ssize(adapters); ++slot) {
    if (!adapters_->is_taken(slot)) adapters[slot] = {};
  }
  while (!adapters.empty() && adapters.back().pairs.empty()) adapters.pop_back();
  return model;
}

void LiveModel::use_adapters(Model model) {
  if (const std::string reason = refusal(); !reason.empty()) throw InvalidArgumentError(reason);
  change(Pause::they_wait, [&] {
    group_.replace(model, {.new_adapters = true}, true);
    model_ = std::move(model);
  });
}

std::vector<std::string> LiveModel::load_adapter(const std::string& name, const std::filesystem::path& folder) {
  const auto lock = begin();
  Model model = without_spare_adapters();
  std::vector<std::string> notices;
  Lora adapter = read_adapter(model, name, folder, notices);
  // A trainer is likely to write the next version over these files.
  for (auto& [module, pair] : adapter.pairs) {
    for (std::shared_ptr<const StoredMatrix>* half : {&pair.lora_a, &pair.lora_b}) {
      auto copy = std::make_shared<StoredMatrix>(**half);
      copy->weight = copied_to_host(copy->weight);
      *half = std::move(copy);
    }
  }
  std::vector<Lora>& adapters = model.decoder.lora.adapters;
  const auto is_spare = [](const Lora& each) { return each.pairs.empty(); };
  const auto slot = static_cast<int>(std::ranges::find_if(adapters, is_spare) - adapters.begin());
  if (slot == kMaxLoras) {
    throw InvalidArgumentError(concat("The engine has ", kMaxLoras, " adapters, which is the most. Unload one first."));
  }
  (slot < std::ssize(adapters) ? adapters[slot] : adapters.emplace_back()) = std::move(adapter);
  try {
    use_adapters(std::move(model));
  } catch (const OutOfMemoryError&) {
    // There was room for its weights, but not for its part of a step.
    if (is_sleeping_)
      change(Pause::they_wait, [this] {
        model_ = without_spare_adapters();
        group_.replace(model_, {.new_adapters = true});
        is_cache_awake_ = true;
      });
    throw;
  }
  adapters_->add(name, slot);
  return notices;
}

void LiveModel::unload_adapter(const std::string& name) {
  const auto lock = begin();
  if (name.empty()) throw InvalidArgumentError("The adapter's name is empty.");
  adapters_->remove(name);
  // Otherwise, and if requests still use it, the next change of adapters frees its memory.
  if (refusal().empty()) use_adapters(without_spare_adapters());
}

}  // namespace tailrace
