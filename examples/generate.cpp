// Continues a prompt of token ids and prints each new id as it comes.
#include <tailrace/generator.h>

#include <charconv>
#include <cstdint>
#include <cstring>
#include <iostream>
#include <vector>

int main(int argc, char** argv) {
  std::vector<std::int32_t> prompt;
  bool usable = argc >= 3;
  for (int index = 2; index < argc; ++index) {
    const char* end = argv[index] + std::strlen(argv[index]);
    const auto [stop, error] = std::from_chars(argv[index], end, prompt.emplace_back());
    usable = usable && error == std::errc() && stop == end;
  }
  if (!usable) {
    std::cerr << "usage: generate MODEL_FOLDER TOKEN_ID...\n";
    return 2;
  }

  try {
    tailrace::Generator generator(argv[1], {.session_len = 2048, .max_batch_size = 1});
    for (const auto& line : generator.notices()) std::cerr << line << '\n';

    tailrace::Stream stream = generator.submit(prompt, {.max_new_tokens = 16});
    while (const auto token = stream.next()) std::cout << *token << std::endl;
  } catch (const tailrace::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
  return 0;
}
