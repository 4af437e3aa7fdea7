package verbs

// A LoadError says that a shared library is missing, or lacks a symbol.
type LoadError struct {
	Library string // Library is its name, such as "libibverbs.so.1".
	Detail  string // Detail is the dynamic loader's message.
}

func (e *LoadError) Error() string {
	return "load " + e.Library + ": " + e.Detail
}
