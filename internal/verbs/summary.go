package verbs

// A Route is a kind of way to an address. A greater one is better.
type Route uint8

// The kinds of route.
const (
	NoRoute      Route = iota // rdma_cm would take the address for a neighbour, and wait for it to answer.
	UnknownRoute              // The kernel did not say.
	ViaRouter
	OnLink // The address is on one of the interface's subnets.
)

// A PortSummary is what the kernel tells of a port to a process that has not opened its device.
type PortSummary struct {
	Device     string
	Num        int
	Active     bool
	InfiniBand bool
	IWARP      bool
	Rate       int64 // Rate is the active width times the active speed, in bits a second, or 0 if unknown.
	NUMANode   int   // NUMANode is the device's, or negative if unknown.
}
