package conn

import "github.com/verbline/verbline/internal/wire"

// The exported constants are written as numbers, so that the documentation shows
// their values. Each line here compiles only while one equals its value on the wire.
var (
	_ [MaxHeader]struct{} = [wire.MaxHeader]struct{}{}

	_ [MayGet]struct{}    = [wire.MayRead]struct{}{}
	_ [MayPut]struct{}    = [wire.MayWrite]struct{}{}
	_ [MayUpdate]struct{} = [wire.MayUpdate]struct{}{}

	_ [Sum]struct{}     = [wire.Sum]struct{}{}
	_ [Min]struct{}     = [wire.Min]struct{}{}
	_ [Max]struct{}     = [wire.Max]struct{}{}
	_ [Replace]struct{} = [wire.Replace]struct{}{}
)
