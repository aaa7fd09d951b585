#pragma once

#include <stdexcept>

namespace tailrace {

/// Base of all that we throw. A message gives the cause, the figures and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A model's files are missing, damaged, inconsistent or of a kind that we do not run.
class CheckpointError : public Error {
 public:
  using Error::Error;
};

/// A setting or a request's field is out of range.
class InvalidArgumentError : public Error {
 public:
  using Error::Error;
};

/// The model or a setting needs more memory than the device has.
class OutOfMemoryError : public Error {
 public:
  using Error::Error;
};

/// The device is absent, unusable or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace tailrace
