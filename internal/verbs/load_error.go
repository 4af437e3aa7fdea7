package verbs

import "errors"

// ErrStatic says that the program cannot load the libraries, whether or not they are there.
var ErrStatic = errors.New("this program is statically linked, and RDMA needs dynamic linking")

// A LoadError says that a shared library is missing, or lacks a symbol.
type LoadError struct {
	Library string // Library is its name, such as "libibverbs.so.1".
	Detail  string // Detail is the dynamic loader's message.
}

func (e *LoadError) Error() string {
	return "load " + e.Library + ": " + e.Detail
}
