package card

import "errors"

// A Grant says what a key to the application's memory is for.
type Grant struct {
	Read, Write bool

	// ForMessage means that the peer writes each byte once and then says so, so that the
	// order of its writes does not matter.
	ForMessage bool

	// ShareKey lets peers have the same key, where the device cannot give each its own
	// over one registration.
	ShareKey bool

	// Again means that the key was refused before. Another refusal is not counted, and
	// does not make others give memory back.
	Again bool

	// Further means that another of the connection's rails has the same bytes pinned.
	Further bool
}

// These say why the application's memory was not registered. The device was not asked.
var (
	// ErrNoRoom may pass as soon as somebody gives memory back.
	ErrNoRoom = errors.New("the budget has no room for the memory now")

	// ErrNeverFits lasts until a limit changes, or the memory is kept.
	ErrNeverFits = errors.New("the memory is more than the budget or the device takes")

	// ErrGoMemory and ErrOtherBudget last for good.
	ErrGoMemory    = errors.New("memory that belongs to Go is never pinned (use Transport.Alloc, or a mapping of your own)")
	ErrOtherBudget = errors.New("the buffer is from a Transport with another budget (use one of this Transport's)")

	// ErrNotYet means that the registration is under way, and will mark work as due.
	ErrNotYet = errors.New("the memory is being registered")
)

// IsRefusal reports whether err is the library's own refusal, and not a device's.
func IsRefusal(err error) bool {
	return errors.Is(err, ErrNoRoom) || errors.Is(err, ErrNeverFits) || IsLasting(err)
}

// IsLasting reports whether err says that the memory can never be registered.
func IsLasting(err error) bool { return errors.Is(err, ErrGoMemory) || errors.Is(err, ErrOtherBudget) }

// A Refusal is one of the errors above, in the words of another that gives the numbers.
type Refusal struct{ Kind, Err error }

func (r *Refusal) Error() string   { return r.Err.Error() }
func (r *Refusal) Unwrap() []error { return []error{r.Kind, r.Err} }

// An Attempt is the result of asking for a registration without waiting long.
type Attempt[T any] struct {
	Value T
	Err   error

	// Finish is set if the registration is a long one. It makes it, and must be called once.
	Finish func() (T, error)
}

// Usage counts what a budget has been asked.
type Usage struct{ Registrations, Refusals int64 }
